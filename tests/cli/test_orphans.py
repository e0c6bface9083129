import json
import sys

import psutil
from machines.story import install_kernel
from support.cells import hold
from support.parking import store_proof

from jupyter_gpu_guard.units import GIB

#: The fields of a record as 9a9d5b7 wrote it.
RELEASED = (
    *("holder_id", "label", "pid", "started", "needed_bytes", "connection_file"),
    *("server_pid", "server_started", "identity", "version"),
)


def test_a_parked_kernel_that_outlives_its_server_and_a_clock_step_is_resumed(
    cli, start_server, simulator, request
):
    store_proof(cli.directory / "home")
    server = start_server(simulator, "--GpuGuard.allow_park=True")
    argv = ["env", "-u", "JPY_PARENT_PID", sys.executable, "-m", "ipykernel_launcher"]
    install_kernel(server, "hardy", argv)
    server.notebook("A.ipynb", kernel_name="hardy").run(hold(6))
    holder = server.holder("A.ipynb", where=lambda holder: "park" in holder["actions"])
    server.do(holder, "park", method="driver")
    request.addfinalizer(psutil.Process(holder["pids"][0]).kill)
    (path,) = (server.home / "runtime").glob("*/parked-*.json")
    record = json.loads(path.read_text())
    record = {key: record[key] for key in RELEASED}
    # What a step of the clock does to the times that psutil gives.
    record |= {key: record[key] - 2 for key in ("started", "server_started")}
    path.write_text(json.dumps(record, indent=1))
    assert "No parked kernel has outlived" in cli("resume").stdout

    server.process.kill()
    server.process.wait()
    simulator.occupy(8 * GIB)
    assert "to resume, and 3 GiB is free" in cli("resume", status=1).stderr
    simulator.vacate()

    assert "Resumed A.ipynb" in cli("resume").stdout
    assert (simulator.process_state(holder["pids"][0]), path.exists()) == ("running", False)
