"""What an idle ``watch`` costs."""

import subprocess
import sys
import time
from collections.abc import Iterator

import psutil
from support.cells import hold
from support.server import private_environment
from support.vs_code import VsCode

from jupyter_gpu_guard.units import MIB

from .rig import Rig, Row, cpu_seconds

SECONDS = 20


def measure() -> Iterator[Row]:
    with Rig(10) as rig:
        environment = private_environment(rig.directory / "home", rig.simulator)
        environment["JUPYTERHUB_USER"] = "benchmark"  # So that your own kernels are left alone.
        for name in "ab":
            rig.enter_context(VsCode(rig.directory / f"{name}.ipynb", environment)).run(hold(1))
        command = [sys.executable, "-m", "jupyter_gpu_guard", "watch", "--GpuGuard.take_turns=True"]
        watch = psutil.Popen(command, env=environment, stderr=subprocess.PIPE)
        rig.callback(watch.communicate)
        rig.callback(watch.terminate)
        for _ in range(3):  # That it watches, and that it has each kernel.
            watch.stderr.readline()
        time.sleep(15)  # Until then, new processes are looked at again.
        family = [watch, *watch.children()]
        before = cpu_seconds(family)
        time.sleep(SECONDS)
        share = (cpu_seconds(family) - before) / SECONDS
        own, *others = (process.memory_info().rss / MIB for process in family)
    yield Row("CPU, with the driver process", f"**{share:.2%}** of a core", "0.5%", share < 0.005)
    yield Row("Resident memory", f"**{own:.0f} MiB**", "50 MiB", own < 50)
    yield Row("... of the driver process", f"{sum(others):.0f} MiB")
