"""Times the copies that parking makes, beside the fastest that the driver can make.

It runs as a process of its own, because it needs a CUDA context.
"""

from __future__ import annotations

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import partial

from ...agent.tensors.copier import Copier, Span, host_buffer
from ...driver.child import command_for
from ...driver.cuda import Cuda
from ...units import GIB, MIB

SIZE = 256 * MIB
_ROUNDS = 3


def measure(environment: Mapping[str, str]) -> dict[str, float]:
    """Return GiB a second by kind of copy, on the first GPU that ``environment`` shows."""
    done = subprocess.run(
        command_for(__name__), env=environment, capture_output=True, text=True, timeout=120
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or "The process crashed.")
    speeds: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return speeds


def _speeds() -> dict[str, float]:
    cuda, on_gpu, pinned, size = Cuda(), c_uint64(), c_void_p(), c_size_t(SIZE)
    cuda.use_first_gpu()
    cuda.call("cuMemAlloc_v2", byref(on_gpu), size)
    cuda.call("cuMemHostAlloc", byref(pinned), size, 0)
    noise = os.urandom(MIB)
    for offset in range(0, SIZE, MIB):
        ctypes.memmove((pinned.value or 0) + offset, noise, MIB)

    def move(buffer: ctypes.c_char, *, to_host: bool) -> None:
        with Copier([0], keeps_gil=False) as copier:
            copier.copy([Span(0, on_gpu.value, ctypes.addressof(buffer), SIZE)], to_host=to_host)

    seconds = defaultdict(list)
    for _ in range(_ROUNDS):
        # A park writes to fresh pages, which takes part of its time.
        buffer = ctypes.c_char.from_buffer(host_buffer(SIZE))
        copies = {
            "pinned_to_gpu": partial(cuda.call, "cuMemcpyHtoD_v2", on_gpu, pinned, size),
            "pinned_to_host": partial(cuda.call, "cuMemcpyDtoH_v2", pinned, on_gpu, size),
            "park": partial(move, buffer, to_host=True),
            "resume": partial(move, buffer, to_host=False),
        }
        for name, copy in copies.items():
            began = time.perf_counter()
            copy()
            seconds[name].append(time.perf_counter() - began)
    return {name: round(SIZE / GIB / statistics.median(one), 1) for name, one in seconds.items()}


if __name__ == "__main__":
    json.dump(_speeds(), sys.stdout)
