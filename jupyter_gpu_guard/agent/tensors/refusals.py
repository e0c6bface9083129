"""What rules out moving any of a kernel's tensors, as far as that is known without a search."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import Iterator

from ..frameworks import loaded_frameworks
from ..imports import is_imported

OLDEST_PYTORCH = (2, 6)

#: These take an address by ``data_ptr`` or ``__cuda_array_interface__``, which leave no trace.
_BORROWERS = {
    "cupy": "CuPy",
    "numba.cuda": "Numba",
    "rmm": "RAPIDS",
    "cudf_polars.callback": "Polars",
    "pycuda": "PyCUDA",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "tensorrt": "TensorRT",
    "onnxruntime": "ONNX Runtime",
    "transformer_engine": "Transformer Engine",
    "nvidia.dali": "DALI",
    "warp": "Warp",
    "taichi": "Taichi",
    "horovod": "Horovod",
    "mpi4py.MPI": "MPI",
}
#: Other libraries import these for nothing, so they count only once they use the GPU.
_WHEN_ON_GPU = {"tensorflow": "TensorFlow", "jax": "JAX", "paddle": "Paddle"}


def refusal(devices: list[int]) -> str | None:
    return next(_refusals(devices), None)


def _refusals(devices: list[int]) -> Iterator[str]:
    frameworks = {framework.name: framework for framework in loaded_frameworks()}
    if (pytorch := frameworks.get("pytorch")) is None or not pytorch.module.cuda.is_initialized():
        yield "Only PyTorch's tensors can be moved, and it has none on the GPU."
        return
    torch = pytorch.module
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_PYTORCH:
        oldest = ".".join(map(str, OLDEST_PYTORCH))
        yield f"Moving tensors needs PyTorch {oldest} or newer, not {torch.__version__}."
    if torch.cuda.get_allocator_backend() != "native":
        yield "Moving tensors needs PyTorch's own allocator."
    yield from pytorch.park_hazards(devices)
    others = [name for module, name in _BORROWERS.items() if is_imported(module)]
    for key in sorted(_WHEN_ON_GPU.keys() & frameworks.keys()):
        with suppress(Exception):
            if not any(frameworks[key].pools(devices)):
                continue
        others.append(_WHEN_ON_GPU[key])
    for name in others:
        yield f"{name} is in use too, and could have borrowed a tensor's address."
    with suppress(AttributeError, KeyError):
        if sys.modules["bitsandbytes.functional"].GlobalPageManager._instance.paged_tensors:
            yield "A paged optimizer of bitsandbytes holds addresses on the GPU."
