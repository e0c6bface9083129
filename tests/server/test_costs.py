"""A question describes what the action then does, or the action is refused."""

import json
import shlex
from datetime import datetime, timezone

import psutil
import pytest
import websocket
from support.cells import CONTEXT, hold, holding_script, take
from support.waiting import eventually

from jupyter_gpu_guard.actions.cost import covers, of_end
from jupyter_gpu_guard.attribution.snapshot import Snapshot
from jupyter_gpu_guard.model import Holder, State
from jupyter_gpu_guard.units import GIB, MIB


@pytest.fixture
def server(share_server):
    return share_server()


def idle(server, label="A.ipynb", **fields):
    return server.holder(label, lambda holder: "drop" in holder["actions"], state="idle", **fields)


def confirm(server, holder, action, cost, **body):
    return server.act(holder, action, confirmation=cost["confirmation"], **body)


def test_a_drop_shows_all_that_would_go_with_a_loop_variable(server):
    notebook = server.notebook("A.ipynb")
    notebook.run(f"{take('p', 1 / 16)}\n{take('rest', 2)}\nmodel = [p, rest]; del rest\nmodel")
    holder = idle(server)

    cost = server.do(holder, "drop", names=["p"], dry_run=True)

    assert cost["freed_bytes"] == 0
    assert "p (64 MiB) will be deleted" in cost["message"]
    assert "also in model, the history" in cost["message"]
    wider = cost["wider"]
    assert (wider["names"], wider["history"]) == (["p", "model"], True)
    assert "model (2.1 GiB)" in wider["message"]
    assert (server.journal(), server.simulator.used_bytes()) == ([], holder["bytes"])
    assert confirm(server, holder, "drop", cost, names=["p", "model"]).json()["reason"] == "changed"
    outcome = confirm(server, holder, "drop", wider, names=wider["names"], history=True).json()
    assert outcome["freed_bytes"] == wider["freed_bytes"] == 2 * GIB + 64 * MIB


def test_a_drop_or_restart_is_refused_if_a_cell_has_run_since_the_question(server):
    notebook = server.notebook("A.ipynb")
    notebook.run(hold(1))
    holder = idle(server)
    bodies = {"drop": {"names": ["model"]}, "restart": {}, "shutdown": {}}
    costs = {key: server.do(holder, key, dry_run=True, **body) for key, body in bodies.items()}
    assert (
        server.act(holder, "drop", names=["gone"], dry_run=True).json()["reason"] == "unknown_name"
    )

    notebook.run("results = 42")

    idle(server)
    for action, body in bodies.items():
        assert confirm(server, holder, action, costs[action], **body).json()["reason"] == "changed"
    notebook.start("import time; time.sleep(600)")
    server.holder("A.ipynb", state="busy")
    assert confirm(server, holder, "restart", costs["restart"]).json()["reason"] == "changed"
    cost = server.do(holder, "restart", dry_run=True)
    assert (cost["working"], "that work will stop" in cost["message"]) == (True, True)
    assert confirm(server, holder, "restart", cost, force=True).ok


def test_a_restart_names_the_jobs_that_it_stops_and_those_that_it_does_not(server, tmp_path):
    child, detached = (holding_script(tmp_path, 1, name) for name in ("eval.py", "serve.py"))
    notebook = server.notebook("A.ipynb")
    notebook.run(
        f"{hold(1)}\nfrom subprocess import Popen\n"
        f"jobs = [Popen({child!r}), Popen({detached!r}, start_new_session=True)]\n"
        "jobs.append(Popen(['sleep', '600']))"
    )
    child, detached, sleeper = notebook.value("[job.pid for job in jobs]")
    survivor = psutil.Process(detached)
    try:
        holder = idle(server, bytes=3 * (GIB + CONTEXT))

        cost = server.do(holder, "restart", dry_run=True)

        assert [job["pid"] for job in cost["jobs"]] == [child, sleeper]
        assert f"eval.py (PID {child}, 1.3 GiB), sleep (PID {sleeper})." in cost["message"]
        assert f"serve.py (PID {detached}, 1.3 GiB) may go on running" in cost["message"]
        outcome = confirm(server, holder, "restart", cost).json()
        assert outcome["freed_bytes"] == cost["freed_bytes"] == 2 * (GIB + CONTEXT)
    finally:
        survivor.kill()


def test_a_terminals_jobs_are_ended_one_by_one_and_never_one_that_was_not_shown(server, tmp_path):
    name = server.jupyter("POST", "terminals")["name"]
    url = f"ws{server.url[4:]}terminals/websocket/{name}?token={server.token}"
    socket = websocket.create_connection(url)
    sweep, other = (shlex.join(holding_script(tmp_path, n, f"{n}.py")) for n in (2, 1))
    socket.send(json.dumps(["stdin", f"{other} &\n{sweep}; {sweep}\n"]))
    holder = server.holder(f"Terminal {name}", bytes=3 * GIB + 2 * CONTEXT)
    first, bystander = holder["jobs"]
    assert (first["name"][-5:], bystander["name"][-5:]) == (" 2.py", " 1.py")
    cost = server.do(holder, "end", dry_run=True)
    assert f"2.py (PID {first['pid']}, 2.3 GiB)" in cost["message"]

    assert (
        "2.py in Terminal" in server.do(holder, "end", pids=[first["pid"]], force=True)["message"]
    )

    now = server.holder(id=holder["id"], where=lambda h: {*h["pids"]} - {*holder["pids"]})
    assert confirm(server, holder, "end", cost, force=True).json()["reason"] == "changed"
    assert server.act(holder, "end", pids=holder["pids"], force=True).json()["reason"] == "changed"
    assert (bystander["pid"] in now["pids"], all(map(psutil.pid_exists, now["pids"]))) == (
        True,
        True,
    )
    server.do(holder, "end", force=True)
    socket.close()


def test_notebooks_of_one_name_are_told_apart_and_followed_through_a_folders_rename(
    start_server, simulator
):
    server = start_server(simulator)
    for folder in ("runs/exp1", "runs/exp2"):
        (server.root / folder).mkdir(parents=True)
        server.notebook(f"{folder}/train.ipynb").run(hold(1))
    holder = idle(server, "exp1/train.ipynb")
    assert server.do(holder, "restart", dry_run=True)["question"] == "Restart exp1/train.ipynb?"

    server.jupyter("PATCH", "contents/runs/exp1", {"path": "runs/best"})

    assert idle(server, "best/train.ipynb")["kernel"]["paths"] == ["runs/best/train.ipynb"]
    assert server.notebook("runs/best/train.ipynb").kernel_id == holder["kernel_id"]
    server.do(idle(server, "exp2/train.ipynb"), "shutdown")
    assert server.journal()[-1]["label"] == "exp2/train.ipynb"
    eventually(lambda: server.holder(id=holder["id"])["label"] == "train.ipynb")


def test_an_end_is_asked_again_only_if_more_would_be_lost():
    state, holder = State("ok"), Holder("job", "process", "train.py")
    snapshot = Snapshot(state, datetime.now(timezone.utc))
    at_work, at_rest = (of_end(snapshot, holder, [], working=each) for each in (True, False))
    assert covers(at_work.confirmation, at_work)
    assert covers(at_work.confirmation, at_rest)
    assert not covers(at_rest.confirmation, at_work)
