"""A kernel whose CUDA context a failed GPU kernel has ruined."""

import pytest
from support.cells import CONTEXT, hold
from support.waiting import eventually

from jupyter_gpu_guard.simulator import KERNELS_BYTES
from jupyter_gpu_guard.units import GIB

WHY = "CUDA has failed in this kernel, after a device-side assert. "
WHY += "Only a restart frees its GPU memory."


@pytest.fixture
def server(share_server):
    return share_server()


def test_it_is_offered_a_restart_and_no_release_or_park(server):
    ruined = server.notebook("ruined.ipynb")
    server.simulator.fail_next_launch()
    ruined.run(f"{hold(2, cache=7)}\ntorch.cuda._sleep(1)")

    holder = server.holder("ruined.ipynb", state="idle", note=WHY)

    assert holder["actions"] == ["restart", "shutdown"]
    for action in ("release", "park"):
        assert WHY in server.act(holder, action).json()["message"]
    needy = server.notebook("next.ipynb")
    needy.run(hold(5), fails=True)
    finding = eventually(lambda: needy.info()["diagnosis"])
    assert [remedy["kind"] for remedy in finding["remedies"]] == ["restart"]
    assert server.do(holder, "restart")["freed_bytes"] == 9 * GIB + CONTEXT + KERNELS_BYTES


def test_a_failure_that_comes_after_the_cell_is_found_by_the_next_action(server):
    ruined = server.notebook("ruined.ipynb")
    ruined.run(f"""{hold(1, cache=1)}
import os, threading, time
def launch():
    while not os.path.exists("go"): time.sleep(0.1)
    torch.cuda._sleep(1); os.remove("go")
threading.Thread(target=launch).start()""")
    holder = server.holder("ruined.ipynb", lambda holder: "release" in holder["actions"])
    server.simulator.fail_next_launch()
    (server.root / "go").touch()
    server.holder("ruined.ipynb", lambda _: not (server.root / "go").exists(), state="idle")

    assert WHY in server.act(holder, "release").json()["message"]
    server.holder("ruined.ipynb", note=WHY, actions=["restart", "shutdown"])


def test_a_library_that_then_fails_in_its_own_words_is_not_blamed(server):
    ruined = server.notebook("ruined.ipynb")
    server.simulator.fail_next_launch()
    error = "RuntimeError('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR')"
    ruined.run(f"{hold(1)}\ntorch.cuda._sleep(1)\nraise {error}", fails=True)

    finding = eventually(lambda: ruined.info()["diagnosis"])

    assert finding["cause"] == "program_bug"
    assert WHY in finding["evidence"]
