"""While tensors are parked, what would have copied one from the GPU still gives a copy.

``weights.cpu()`` of a CPU tensor is the tensor itself. A snapshot taken so would go back to the
GPU with the weights, and change as they train on.
"""

from __future__ import annotations

from functools import wraps
from typing import Any, Callable

from ..patches import Patches

_TO_GPU = "This tensor is parked in host RAM, and goes back to the GPU when its kernel resumes."


def patch_conversions(torch: Any, is_parked: Callable[[Any], bool]) -> Patches:
    tensor = torch.Tensor
    to, cpu, cuda, numpy = tensor.to, tensor.cpu, tensor.cuda, tensor.numpy

    def apart(self: Any, convert: Callable[[Any], Any]) -> Any:
        was_parked = is_parked(self)  # On another thread, it may move at any moment.
        result = convert(self)
        is_alias = result is self and (was_parked or is_parked(self))
        return convert(self.clone()) if is_alias else result

    @wraps(cpu)
    def parked_cpu(self: Any, *args: Any, **options: Any) -> Any:
        return apart(self, lambda value: cpu(value, *args, **options))

    @wraps(cuda)
    def parked_cuda(self: Any, *args: Any, **options: Any) -> Any:
        # It would be a copy where its caller expects the tensor itself, and writes would be lost.
        if is_parked(self):
            raise RuntimeError(_TO_GPU)
        return cuda(self, *args, **options)

    @wraps(to)
    def parked_to(self: Any, *args: Any, **options: Any) -> Any:
        if not is_parked(self):
            return to(self, *args, **options)
        where = {name: value for name, value in options.items() if name != "copy"}
        device = torch._C._nn._parse_to(*args, **where)[0]
        if device is not None and device.type == "cuda":
            raise RuntimeError(_TO_GPU)
        if device is None:
            return to(self, *args, **options)
        return apart(self, lambda value: to(value, *args, **options))

    @wraps(numpy)
    def parked_numpy(self: Any, **options: Any) -> Any:
        if not is_parked(self):
            return numpy(self, **options)
        array = numpy(self.clone(), **options)
        array.flags.writeable = False
        return array

    patches = Patches()
    with patches.together():
        for method in (parked_cpu, parked_cuda, parked_to, parked_numpy):
            patches.set_class_attribute(tensor, method.__name__, method)
    return patches
