"""Parking when the driver, the disk or the clock misbehaves, or the kernel is used meanwhile."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

from support.cells import hold, take
from support.parking import parkable, parked_by_driver, store_proof
from support.waiting import eventually

from jupyter_gpu_guard.units import GIB, MIB

CHECK = "model[0:1].item()"


def records(server):
    return list((server.home / "runtime").glob("*/parked-*.json"))


def test_a_driver_that_will_not_say_a_kernels_state_leaves_it_running(server):
    notebook, holder = parkable(server, "A.ipynb", 2)
    server.simulator.fail_step("get_state")
    assert "was not parked" in server.act(holder, "park", method="driver").json()["message"]
    assert notebook.run(CHECK).result == "7"
    eventually(lambda: not records(server))


def test_parking_is_tried_on_a_test_process_also_on_a_nearly_full_gpu(start_server, simulator):
    simulator.occupy(int(9.5 * GIB))
    server = start_server(simulator, "--GpuGuard.allow_park=True")
    server.state()
    _, holder = parkable(server, "A.ipynb", 0.01, then=f"{take('x', 1)}; del x")
    assert server.get("preferences")["park_proof"] == "untested"
    outcome = server.do(holder, "park", method="driver")
    assert outcome["message"].startswith("Parked A.ipynb. ")
    assert server.get("preferences")["park_proof"] == "passed"


def test_a_cell_that_is_sent_during_a_long_copy_is_not_taken_for_idleness(server, tmp_path):
    notebook, holder = parkable(server, "A.ipynb", 2)
    with ThreadPoolExecutor() as pool, server.simulator.holding_step("checkpoint"):
        pool.submit(server.act, holder, "park", method="driver")
        server.holder("A.ipynb", progress="Copying to host RAM")
        cell = notebook.start(
            f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.1)"
        )
        until = time.monotonic() + 6  # Longer than it takes for a cell to count as missed.
        eventually(lambda: server.state() and time.monotonic() > until)
    notebook.wait(cell, until=lambda cell: "execute_input" in cell.messages)

    server.holder("A.ipynb", state="busy", under_way=None)
    assert server.act(holder, "shutdown").json()["reason"] == "needs_force"


def test_a_task_that_calls_cuda_in_a_parked_kernel_waits_in_sight(server, tmp_path):
    task = f"""
import asyncio, ctypes, os
async def later():
    while not os.path.exists('{tmp_path}/go'):
        await asyncio.sleep(0.2)
    ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
task = asyncio.ensure_future(later())"""
    notebook, _ = parked_by_driver(server, "A.ipynb", 6, then=task)
    server.simulator.occupy(8 * GIB)
    (tmp_path / "go").touch()
    assert "to resume" in eventually(lambda: notebook.info()["waiting"])["summary"]

    server.simulator.vacate()
    server.holder("A.ipynb", state="idle")
    assert notebook.value("task.done()")


def test_using_a_widget_is_activity(server):
    notebook, holder = parkable(server, "A.ipynb", 1)
    notebook.send("comm_msg", {"comm_id": "slider", "data": {}})
    server.holder("A.ipynb", where=lambda now: (now["idle_since"] or "") > holder["idle_since"])


def test_a_kernel_that_fills_the_card_beside_a_context_can_return_at_once(server):
    server.simulator.occupy(300 * MIB)
    notebook, _ = parked_by_driver(server, "A.ipynb", 10.25)
    assert notebook.run(CHECK).result == "7"


MANAGED = {
    "bitsandbytes.functional": "GlobalPageManager=N(_instance=N(paged_tensors=[1]))",
    "cudf_polars.callback": "default_memory_resource=pool",
}


def test_park_is_not_offered_with_a_librarys_own_managed_memory(server):
    notebook, holder = parkable(server, "A.ipynb", 1)
    for module, content in MANAGED.items():
        server.holder("A.ipynb", lambda holder: "park" in holder["actions"])
        notebook.run(f"""
import functools, sys
from types import SimpleNamespace as N
pool = functools.cache(lambda: 1); pool()
sys.modules[{module!r}] = N({content})""")
        row = server.holder("A.ipynb", state="idle", where=lambda h: "park" not in h["actions"])
        assert "managed memory" in row["kernel"]["park_refusal"]
        assert server.act(holder, "park", method="driver").json()["reason"] == "unsafe"
        notebook.run(f"del sys.modules[{module!r}]")


def test_nobody_is_blamed_during_a_restore(server):
    notebook, _ = parked_by_driver(server, "A.ipynb", 8)
    _, rival = parkable(server, "B.ipynb", 8)
    cell = notebook.start(CHECK)
    eventually(lambda: notebook.info()["waiting"])
    with server.simulator.holding_step("restore"):
        server.do(rival, "park", method="driver")
        server.holder("A.ipynb", progress="Copying back to the GPU")
        assert (notebook.info()["waiting"], server.waiting()) == (None, [])
    assert notebook.wait(cell).result == "7"


def test_a_rival_that_asks_nobody_and_takes_granted_room_only_delays_the_restore(server):
    notebook, _ = parked_by_driver(server, "A.ipynb", 8)
    simulator = server.simulator
    asked, restores = simulator.step_calls("get_state"), simulator.step_calls("restore")
    with simulator.holding_step("get_state"):
        cell = notebook.start(CHECK)
        eventually(lambda: simulator.step_calls("get_state") > asked)
        simulator.occupy(5 * GIB)
    eventually(lambda: server.waiting() == ["A.ipynb"])
    assert simulator.step_calls("restore") == restores

    simulator.vacate()
    assert notebook.wait(cell).result == "7"


def test_a_record_that_cannot_be_written_or_removed_harms_no_kernel(server):
    notebook, holder = parkable(server, "A.ipynb", 1)
    (directory,) = (server.home / "runtime").glob("gpu-guard-*")
    record = directory / f"parked-{holder['id']}.json"
    record.mkdir()
    assert server.act(holder, "park", method="driver").json()["reason"] == "storage"
    assert notebook.run(CHECK).result == "7"

    record.rmdir()
    server.do(server.holder("A.ipynb", state="idle"), "park", method="driver")
    record.unlink()
    record.mkdir()
    assert notebook.run(CHECK).result == "7"
    record.rmdir()


def test_a_restart_that_fails_is_refused_and_recorded(server):
    spec = server.home / "data" / "kernels" / "doomed"
    spec.mkdir(parents=True)
    (launcher := spec / "launch").write_text('#!/bin/sh\nexec python -m ipykernel_launcher "$@"')
    launcher.chmod(0o755)
    argv = [str(launcher), "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "", "language": "python"})
    )
    server.notebook("A.ipynb", kernel_name="doomed").run(hold(1))
    holder = server.holder("A.ipynb", state="idle")
    launcher.unlink()

    refusal = server.act(holder, "restart")

    assert (refusal.status_code, refusal.json()["reason"]) == (409, "failed")
    assert [(e["action"], e["result"]) for e in server.journal()] == [("restart", "failed")]


def test_a_home_directory_that_hangs_does_not_hang_the_server(start_server, simulator):
    server = start_server(simulator)
    server.state()  # Like Jupyter, it cannot start without its home.
    path = server.home / "data" / "gpu-guard" / "preferences.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mkfifo(path)  # Reading it blocks for good.
    server.notebook("A.ipynb").run(hold(1))
    assert server.holder("A.ipynb")
    assert server.get("preferences")["allow_park"] is False


def test_the_next_server_removes_the_records_of_kernels_that_have_died(
    start_server, simulator, tmp_path
):
    store_proof(tmp_path / "home")
    server = start_server(simulator, "--GpuGuard.allow_park=True")
    parked_by_driver(server, "A.ipynb", 1)
    server.stop()
    assert records(server)
    start_server(simulator).state()
    eventually(lambda: not records(server))
