"""Made-up states and facts, with sizes in GiB."""

from datetime import datetime, timedelta, timezone

from jupyter_gpu_guard.diagnosis.facts import Facts
from jupyter_gpu_guard.model import FrameworkMemory, Gpu, Holder, KernelTraits, State, Usage
from jupyter_gpu_guard.units import GIB

NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)
OUT_OF_MEMORY = "RuntimeError: CUDA error: out of memory"
CUDNN_FAILED = "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
TENSORFLOW_HANDLE = "E cuda_dnn.cc:353] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"


def gib(size):
    return round(size * GIB)


def kernel(name, size, *, gpu=0, releasable=0, preallocated=False, **fields):
    defaults = {
        "kind": "kernel",
        "label": f"{name}.ipynb",
        "state": "idle",
        "idle_since": NOW - timedelta(hours=3),
        "usage": (Usage(f"GPU-{gpu}", gib(size)),) if size else (),
        "actions": ("release", "drop", "restart", "shutdown"),
        "memory": FrameworkMemory(releasable_bytes=gib(releasable), preallocated=preallocated),
        "kernel": KernelTraits(park_methods=("driver",)),
    }
    return Holder(name, bytes=gib(size), **defaults | fields)


def machine(*holders, total=24, count=1, unattributed=0, driver="580.95.05", cuda="13.0", **fields):
    gpus = []
    for index in range(count):
        used = sum(holder.bytes_on(f"GPU-{index}") for holder in holders) + gib(unattributed)
        gpus.append(
            Gpu(f"GPU-{index}", index, "Card", gib(total), used, gib(total) - used, **fields)
        )
    return State("ok", gpus=tuple(gpus), holders=holders, driver_version=driver, cuda_version=cuda)


def seen(state, **fields):
    """Facts for a failure of the holder "mine" that the server witnessed."""
    defaults = {"witnessed": True, "pid": 1, "holder_id": "mine", "allowed_gpus": state.gpus}
    return Facts(state, NOW, **defaults | fields)


def kinds(remedies):
    return [(remedy.kind, remedy.holder) for remedy in remedies]
