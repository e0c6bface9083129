"""Stand-in tensors: flat, with one value for all the elements of a storage."""

from __future__ import annotations

from dataclasses import dataclass

from . import cuda


@dataclass(frozen=True)
class dtype:
    name: str
    itemsize: int


uint8, float16, float32 = dtype("uint8", 1), dtype("float16", 2), dtype("float32", 4)


class device:
    def __init__(self, name: device | str) -> None:
        self.type, _, index = str(name).partition(":")
        self.index = int(index or cuda.current_device()) if self.type == "cuda" else None

    def __repr__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"


class UntypedStorage:
    def __init__(self, size: int, place: device) -> None:
        self.device = place
        self.value: float = 0
        self._size = size
        self._block = None if place.index is None else cuda.allocate(self, place.index, size)

    def data_ptr(self) -> int:
        return self._block.address if self._block else id(self)

    def nbytes(self) -> int:
        return self._size

    def work(self) -> None:
        if self._block:
            self._block.work()


class Tensor:
    __slots__ = ("__dict__", "__weakref__", "_count", "_storage", "dtype", "layout")

    def __init__(self, storage: UntypedStorage, count: int, kind: dtype) -> None:
        self._storage = storage
        self._count = count
        self.dtype = kind
        self.layout = "torch.strided"

    @staticmethod
    def allocate(count: int, kind: dtype, place: device | str) -> Tensor:
        return Tensor(UntypedStorage(count * kind.itemsize, device(place)), count, kind)

    @property
    def device(self) -> device:
        return self._storage.device

    def untyped_storage(self) -> UntypedStorage:
        return self._storage

    def numel(self) -> int:
        return self._count

    def __getitem__(self, part: slice) -> Tensor:
        return Tensor(self._storage, len(range(self._count)[part]), self.dtype)

    def view(self, *shape: int) -> Tensor:
        return self[:]

    def fill_(self, value: float) -> Tensor:
        self._storage.work()
        self._storage.value = value
        return self

    def to(self, place: str) -> Tensor:
        return Tensor.allocate(self._count, self.dtype, place).fill_(self._storage.value)

    def clone(self) -> Tensor:
        return self.to(str(self.device))

    def cuda(self) -> Tensor:
        return self.to("cuda")

    def sum(self) -> Tensor:
        return Tensor.allocate(1, float32, "cpu").fill_(self.item() * self._count)

    def item(self) -> float:
        self._storage.work()
        return self._storage.value

    def __repr__(self) -> str:
        value = self.item()
        values = str(value) if self._count == 1 else f"[{value}, ..., {value}]"
        return f"tensor({values}, device='{self.device}')"
