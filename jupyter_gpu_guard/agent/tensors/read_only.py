"""Prepares PyTorch in the forked copy of a kernel whose tensors are parked.

There ``weight.cpu()`` is the weight itself. A write to either would change both, and a file that
the cell then saved would hold wrong numbers. So writes to parked memory raise an error.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, Iterator

from ..frameworks.pytorch import PyTorch

_READ_ONLY = (
    "This tensor is parked, and a cell without the GPU cannot change it. Change a clone() of it, "
    "or run the cell once the kernel has resumed."
)
_NO_GPU = "This kernel is parked, and a cell without the GPU cannot use CUDA."
#: PyTorch 2.6 frees a mode that nothing else refers to when it prints a tensor, and then crashes.
_modes: list[Any] = []


def make_parked_tensors_read_only() -> None:
    """Make writes to parked tensors raise, and CUDA too. Nothing undoes this."""
    torch = sys.modules["torch"]
    # PyTorch's own error would blame multiprocessing.
    torch.cuda._lazy_init = _refuse_cuda
    # OpenMP would wait for ever for the threads that it had before the fork.
    torch.set_num_threads(1)
    base: Any = torch.utils._python_dispatch.TorchDispatchMode

    class ReadOnly(base):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # That would import the compiler, which takes seconds.

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(_is_parked(torch, value) for value in _written(operator, args, kwargs or {})):
                raise RuntimeError(_READ_ONLY)
            return operator(*args, **kwargs or {})

    _modes.append(ReadOnly().__enter__())
    to_array = torch.Tensor.numpy

    def numpy(tensor: Any, **options: Any) -> Any:
        """NumPy's writes pass no operator, so it gets a copy, as it would have from the GPU."""
        array = to_array(tensor, **options)
        return array.copy(order="K") if _is_parked(torch, tensor) else array

    torch.Tensor.numpy = numpy


def _refuse_cuda() -> None:
    raise RuntimeError(_NO_GPU)


def _written(operator: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """Yield the arguments that the operator changes."""
    for index, declared in enumerate(operator._schema.arguments):
        if declared.alias_info and declared.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(declared.name)
            yield from value if isinstance(value, (list, tuple)) else [value]


def _is_parked(torch: Any, value: Any) -> bool:
    with suppress(RuntimeError, TypeError):  # Not all have a storage.
        return PyTorch.parked_from(torch.Tensor.untyped_storage(value)) is not None
    return False
