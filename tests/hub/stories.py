"""Steps that several kinds of Hub go through."""

import json
from datetime import datetime, timezone

from support.waiting import eventually

from jupyter_gpu_guard.simulator.control import CONTEXT_BYTES
from jupyter_gpu_guard.units import GIB

SECRET = "secret-plan"
HELD = 9 * GIB + CONTEXT_BYTES
_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def allocation(gib):
    return f"import torch; x = torch.empty({gib * GIB}, dtype=torch.uint8, device='cuda')"


def silent_training(gib):
    return f"{allocation(gib)}\nimport time\nwhile True: x.fill_(1); time.sleep(0.1)"


def fill_cache(notebook):
    """Leave 9 GiB that release can free, and an error that it could let go of."""
    failure = "import sys; sys.last_value = RuntimeError('CUDA out of memory')"
    notebook.run(f"{allocation(9)}; del x\n{failure}")


def askable(server, used_after=_EPOCH):
    """``used_after`` rules out a report from before the owner's latest cell."""
    return server.holder(
        where=lambda holder: datetime.fromisoformat(holder["idle_since"]) > used_after,
        kind="other_user",
        state="idle",
        bytes=HELD,
        actions=["ask"],
    )


def incoming(server):
    return eventually(lambda: server.get("requests")["incoming"])


def latest_answer(server):
    def answered():
        outgoing = server.get("requests")["outgoing"]
        return outgoing and outgoing[-1]["answer"] and outgoing[-1]

    return eventually(answered)


def answer(server, request, choice):
    return server.request("POST", f"requests/{request['id']}", {"answer": choice})


def everything_shown_by(server):
    details = [server.get(f"holders/{holder['id']}") for holder in server.holders()]
    return json.dumps([details, *map(server.get, ("state", "requests", "journal", "doctor"))])


def assert_adds_up(server):
    state = server.state()
    for gpu in state["gpus"]:
        usage = [u for holder in state["holders"] for u in holder["usage"]]
        held = sum(u["bytes"] or 0 for u in usage if u["gpu"] == gpu["uuid"])
        assert held + gpu["unattributed_bytes"] == gpu["used_bytes"]


def assert_untouchable(server, holder):
    for action in ("release", "drop", "park", "resume", "restart", "shutdown", "end"):
        response = server.act(holder, action, force=True, history=True)
        assert (response.status_code, response.json()["reason"]) == (409, "not_yours")
