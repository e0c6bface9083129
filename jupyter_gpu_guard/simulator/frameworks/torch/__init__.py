"""The demo's stand-in for PyTorch. It allocates from the simulated driver, and computes nothing."""

from __future__ import annotations

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from _simulated_cuda import count_elements

from . import cuda  # As in the real one, the allocator is loaded by the time that _C is.

# isort: split
from . import _C, nn
from ._storage import Memory, UntypedStorage, device
from ._tensor import Tensor, dtype, float16, float32, strided, uint8
from .cuda import OutOfMemoryError

__version__ = "2.13.0+simulated"
__all__ = [
    "_C",
    "OutOfMemoryError",
    "Tensor",
    "UntypedStorage",
    "cuda",
    "device",
    "dtype",
    "empty",
    "float16",
    "float32",
    "nn",
    "ones",
    "strided",
    "uint8",
    "zeros",
]

no_grad = enable_grad = inference_mode = nullcontext
optim = SimpleNamespace(Optimizer=nn.Module)
utils = SimpleNamespace(_python_dispatch=SimpleNamespace(TorchDispatchMode=nullcontext))


def set_num_threads(count: int) -> None:
    """It computes on no thread."""


def frombuffer(buffer: Any, dtype: dtype) -> Tensor:
    return Tensor(Memory(len(buffer), device("cpu"), buffer), len(buffer) // dtype.itemsize, dtype)


def empty(*size: Any, dtype: dtype = float32, device: device | str = "cpu") -> Tensor:
    return Tensor.allocate(count_elements(size), dtype, device)


def zeros(*size: Any, dtype: dtype = float32, device: device | str = "cpu") -> Tensor:
    return empty(*size, dtype=dtype, device=device).fill_(0)


def ones(*size: Any, dtype: dtype = float32, device: device | str = "cpu") -> Tensor:
    return empty(*size, dtype=dtype, device=device).fill_(1)
