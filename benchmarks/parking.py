"""Parking by tensors on the real PyTorch, beside one plain copy of the same bytes."""

from collections.abc import Iterator

from gpu.parking.conftest import TorchKernel
from gpu.parking.speed import measure as measure_in
from gpu.simulated.kernelspec import environment, frameworks_python

from jupyter_gpu_guard.units import GIB

from .rig import Rig, Row

SIZE = 4 * GIB


def measure() -> Iterator[Row]:
    with Rig() as rig:
        simulated = rig.simulator.environment()
        variables = simulated | environment(simulated["LD_LIBRARY_PATH"])
        kernel = rig.enter_context(TorchKernel(rig.directory, variables, frameworks_python()))
        kernel.simulator = rig.simulator
        kernel.install()
        model = measure_in(kernel, 300, SIZE)
        many = {count: measure_in(kernel, count, 4096 * count) for count in (10_000, 100_000)}
    ways = (("Park", model.park, model.plain_out), ("Resume", model.resume, model.plain_back))
    for way, seconds, plain in ways:
        result = f"{seconds / plain:.2f} times ({seconds:.2f} s against {plain:.2f} s)"
        yield Row(f"{way} 300 tensors, 4 GiB", result, "1.25", seconds <= 1.25 * plain)
    each = {count: 1e6 * (one.park + one.resume) / count for count, one in many.items()}
    result = ", ".join(f"{time:.0f} µs at {count:,}" for count, time in each.items())
    yield Row("A small tensor's round trip", result, "Flat", each[100_000] <= 1.5 * each[10_000])
    yield Row("Host RAM while parked", f"{model.peak_ram:.2f} times", "1.1", model.peak_ram <= 1.1)
    yield Row("Of that, kept after the resume", f"{model.ram_kept:.1%}", "0", model.ram_kept < 0.02)
