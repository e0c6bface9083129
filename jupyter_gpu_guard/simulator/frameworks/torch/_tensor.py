"""Stand-in tensors: flat, with one value for all the elements of a storage."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from ._storage import Memory, UntypedStorage, device


@dataclass(frozen=True)
class dtype:
    name: str
    itemsize: int


uint8, float16, float32 = dtype("uint8", 1), dtype("float16", 2), dtype("float32", 4)


strided = "torch.strided"


def _always(value: object) -> Any:
    return property(lambda self: value)


class Tensor:
    __slots__ = ("__dict__", "__weakref__", "_count", "_memory", "dtype")

    layout = _always(strided)
    _base = grad = grad_fn = _always(None)
    is_nested = is_quantized = requires_grad = retains_grad = _always(False)
    _version = _always(0)
    is_conj = is_neg = is_inference = _fix_weakref = lambda self: False

    def __init__(self, memory: Memory, count: int, kind: dtype) -> None:
        self._memory, self._count, self.dtype = memory, count, kind
        memory.tensors.add(self)

    @staticmethod
    def allocate(count: int, kind: dtype, place: device | str) -> Tensor:
        return Tensor(Memory(count * kind.itemsize, device(place)), count, kind)

    @property
    def device(self) -> device:
        return self._memory.device

    @property
    def data(self) -> Tensor:
        return self[:]

    @data.setter
    def data(self, other: Tensor) -> None:
        self.set_(other.untyped_storage(), 0, other.size())

    @property
    def _cdata(self) -> int:
        return id(self)

    def _use_count(self) -> int:
        return 1

    def set_(self, storage: UntypedStorage, offset: int, size: tuple[int], *_: object) -> None:
        self._memory.tensors.discard(self)
        self._memory, (self._count,) = storage.memory, size
        self._memory.tensors.add(self)

    def untyped_storage(self) -> UntypedStorage:
        return UntypedStorage(self._memory)

    def storage_offset(self) -> int:
        return 0

    def size(self) -> tuple[int]:
        return (self._count,)

    def stride(self) -> tuple[int]:
        return (1,)

    def numel(self) -> int:
        return self._count

    def requires_grad_(self) -> Tensor:
        return self

    def __getitem__(self, part: slice) -> Tensor:
        return Tensor(self._memory, len(range(self._count)[part]), self.dtype)

    def view(self, *shape: int) -> Tensor:
        return self[:]

    def fill_(self, value: float) -> Tensor:
        self._memory.write(struct.pack("f", value))
        return self

    def copy_(self, source: Tensor) -> Tensor:
        self._memory.write(source._memory.read()[: self._memory.size])
        return self

    def to(self, place: str) -> Tensor:
        return self._copy_to(place)

    def clone(self) -> Tensor:
        return self._copy_to(str(self.device))

    def cuda(self) -> Tensor:
        return self._copy_to("cuda")

    def cpu(self) -> Tensor:
        return self._copy_to("cpu")

    def numpy(self) -> Any:
        raise TypeError("The demo's stand-in for PyTorch has no NumPy arrays.")

    def sum(self) -> Tensor:
        return Tensor.allocate(1, float32, "cpu").fill_(self.item() * self._count)

    def item(self) -> float:
        (value,) = struct.unpack_from("f", self._memory.read())
        return int(value) if value.is_integer() else float(value)

    def __repr__(self) -> str:
        value = self.item()
        values = str(value) if self._count == 1 else f"[{value}, ..., {value}]"
        return f"tensor({values}, device='{self.device}')"

    def _copy_to(self, place: str) -> Tensor:
        return Tensor.allocate(self._count, self.dtype, place).copy_(self)
