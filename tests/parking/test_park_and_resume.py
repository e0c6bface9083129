import json

import pytest
from support.cells import CONTEXT, take
from support.parking import parkable, parked_by_driver, store_proof
from support.waiting import eventually

from jupyter_gpu_guard.units import GIB, MIB

CHECK = "runs.append(1); (model[0:1].item(), len(runs))"


def test_a_waiting_cell_names_who_is_in_the_way_and_runs_once_when_there_is_room(server):
    first, holder = parkable(server, "A.ipynb", 8, then=f"{take('x', 1)}; del x")
    outcome = server.do(holder, "park", method="driver")
    assert outcome == {
        "freed_bytes": 9 * GIB + CONTEXT,
        "message": "Parked A.ipynb. That freed 9.3 GiB.",
    }
    row = server.holder("A.ipynb", state="parked", bytes=0)
    # The cache was emptied first, so it needs no room.
    assert row["kernel"]["resume_needs"][0]["bytes"] == 8 * GIB + CONTEXT + 512 * MIB
    assert row["actions"] == ["resume", "restart", "shutdown"]

    _, rival = parkable(server, "B.ipynb", 9)
    assert server.act(holder, "resume").json()["reason"] == "no_room"
    cell = first.start(CHECK)
    waiting = eventually(lambda: first.info()["waiting"])
    assert waiting["holders"] == [rival["id"]]
    assert "B.ipynb holds 9.3 of 11 GiB" in waiting["summary"]
    assert waiting["remedies"][0]["kind"] == "park"

    server.do(rival, "park", method="driver")
    assert first.wait(cell).result == "(7, 1)"
    assert first.info()["waiting"] is None
    assert server.holder("B.ipynb")["state"] == "parked"
    entry = eventually(lambda: [e for e in server.journal() if e["why"] == "cell"])
    assert (entry[0]["action"], entry[0]["result"]) == ("resume", "done")


def test_an_interrupt_ends_the_wait_and_leaves_the_kernel_parked_and_whole(server):
    notebook, holder = parked_by_driver(server, "A.ipynb", 8)
    server.simulator.occupy(5 * GIB)
    cell = notebook.start(CHECK)
    eventually(lambda: notebook.info()["waiting"])
    notebook.interrupt()
    assert notebook.wait(cell).status == "error"
    eventually(lambda: notebook.info()["waiting"] is None)

    server.simulator.vacate()
    for request in ("complete_request", "inspect_request"):
        notebook.wait(notebook.send(request, {"code": "model", "cursor_pos": 5, "detail_level": 0}))
    notebook.connect()
    assert server.holder("A.ipynb", where=lambda h: "resume" in h["actions"])["state"] == "parked"
    assert server.simulator.process_state(holder["pids"][0]) == "parked"
    server.do(holder, "resume")
    assert notebook.run(CHECK).result == "(7, 1)"


def test_a_kernel_that_blocks_in_the_driver_with_the_gil_is_resumed(server, tmp_path):
    trigger = tmp_path / "go"
    notebook, holder = parked_by_driver(
        server,
        "A.ipynb",
        2,
        then=f"""
import ctypes, os, threading, time
def block():
    while not os.path.exists({str(trigger)!r}):
        time.sleep(0.2)
    ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
threading.Thread(target=block).start()""",
    )
    trigger.touch()
    eventually(lambda: server.simulator.process_state(holder["pids"][0]) == "running")
    assert notebook.run(CHECK).result == "(7, 1)"


@pytest.mark.parametrize("action", ["restart", "shutdown"])
def test_a_parked_kernel_can_be_restarted_or_shut_down(server, action):
    _, holder = parked_by_driver(server, "A.ipynb", 2)
    (record,) = (server.home / "runtime").glob("*/parked-*.json")
    assert json.loads(record.read_text())["version"] == 1
    assert record.stat().st_mode & 0o077 == 0

    assert server.act(holder, action).json()["reason"] == "needs_force"
    assert server.do(holder, action, force=True)["freed_bytes"] == 0
    assert server.holders() == []
    assert not record.exists()


def test_a_failed_checkpoint_is_rolled_back_and_a_failed_restore_is_told(server):
    notebook, holder = parkable(server, "A.ipynb", 2)
    server.simulator.fail_step("checkpoint", 801)
    assert "was not parked" in server.act(holder, "park", method="driver").json()["message"]
    assert notebook.run(CHECK).result == "(7, 1)"
    assert not list((server.home / "runtime").glob("*/parked-*"))

    server.simulator.recover()
    server.do(server.holder("A.ipynb", state="idle"), "park", method="driver")
    server.simulator.fail_step("restore")
    restores = server.simulator.step_calls("restore")
    notebook.start(CHECK)
    waiting = eventually(lambda: notebook.info()["waiting"])
    assert "only a restart helps" in waiting["summary"]
    row = server.holder("A.ipynb", state="lost", under_way=None)
    assert (row["actions"], row["kernel"]["resume_needs"]) == (["restart", "shutdown"], [])
    assert server.act(holder, "resume").status_code == 409
    assert server.simulator.step_calls("restore") == restores + 1


def test_an_overdue_copy_is_reported_and_left_to_finish(start_server, simulator):
    simulator.occupy(int(9.5 * GIB))
    server = start_server(simulator, "--GpuGuard.allow_park=True", "--GpuGuard.action_timeout=1")
    notebook, holder = parkable(server, "A.ipynb", 0.5)
    with simulator.holding_step("checkpoint"):
        assert server.act(holder, "park", method="driver").json()["reason"] == "overdue"
        eventually(lambda: simulator.step_calls("checkpoint"))
        assert server.holder("A.ipynb", actions=[])["progress"]
        assert server.act(holder, "release").json()["reason"] == "in_progress"

    (entry,) = eventually(server.journal)
    assert "Parked A.ipynb, which is untested here" in entry["message"]
    assert notebook.run(CHECK).result == "(7, 1)"


def test_two_servers_never_restore_into_the_same_room(start_server, simulator, tmp_path):
    store_proof(tmp_path / "home")
    server, other = (start_server(simulator, "--GpuGuard.allow_park=True") for _ in range(2))
    (first, a), (second, b) = (
        parked_by_driver(server, "A.ipynb", 7),
        parked_by_driver(other, "B.ipynb", 7),
    )
    server.simulator.slow_step("restore", 1)
    for notebook in (first, second):
        notebook.start(CHECK)

    eventually(lambda: first.info()["waiting"] or second.info()["waiting"])
    states = lambda: {server.simulator.process_state(h["pids"][0]) for h in (a, b)}  # noqa: E731
    eventually(lambda: states() == {"running", "parked"})
    assert simulator.step_calls("restore") == 1
