"""What the measures share: a machine, servers on it, and ways to time them."""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
from support.client import API
from support.server import Server
from support.waiting import eventually

from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB, MIB

GPU_COUNT = 8
PANEL_INTERVAL_SECONDS = 1.0


@dataclass(frozen=True)
class Row:
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


class Rig(contextlib.ExitStack):
    """Eight simulated GPUs, and real processes that the driver lists on them."""

    def __init__(self, process_count: int = 0) -> None:
        super().__init__()
        self._process_count = process_count

    def __enter__(self) -> "Rig":
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.simulator = Simulator(self.directory / "simulator", [80 * GIB] * GPU_COUNT)
        # Each process reads this pipe, and so ends when the benchmark does.
        self._lifeline, held = os.pipe()
        self._processes: list[subprocess.Popen[bytes]] = []
        self.callback(lambda: [process.wait() for process in self._processes])
        self.callback(os.close, self._lifeline)
        self.callback(os.close, held)
        for _ in range(self._process_count):
            self.add_process()
        return self

    def add_process(self) -> None:
        process = subprocess.Popen(["cat"], stdin=self._lifeline)
        self.simulator.occupy(300 * MIB, len(self._processes) % GPU_COUNT, pid=process.pid)
        self._processes.append(process)

    def server(self, *arguments: str, guarded: bool = True) -> Server:
        """JupyterLab's server, with or without the extension."""
        extensions = {"jupyterlab": True, "jupyter_gpu_guard": guarded}
        arguments += (f"--ServerApp.jpserver_extensions={extensions}",)
        server = self.enter_context(Server(self.directory / "home", self.simulator, *arguments))
        assert ("jupyter_gpu_guard | extension was successfully loaded" in server.log) == guarded
        return server


def warm_up(server: Server) -> None:
    eventually(lambda: server.state()["status"] == "ok")


def with_driver_process(server: Server) -> list[psutil.Process]:
    process = psutil.Process(server.process.pid)
    return [process, *(each for each in process.children() if "nvml" in each.cmdline()[-2])]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """To the nanosecond, from the clock that ``clock_getcpuclockid`` names on Linux."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def seconds_for(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextlib.contextmanager
def viewers(server: Server, count: int = 1) -> Iterator[None]:
    """Clients that poll as an open panel does, evenly out of step."""
    done = threading.Event()

    def poll(delay: float) -> None:
        with requests.Session() as session:
            session.trust_env = False
            while not done.wait(delay):
                session.get(f"{server.url}{API}state", params={"token": server.token})
                delay = PANEL_INTERVAL_SECONDS

    delays = (number * PANEL_INTERVAL_SECONDS / count for number in range(count))
    threads = [threading.Thread(target=poll, args=[delay]) for delay in delays]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
