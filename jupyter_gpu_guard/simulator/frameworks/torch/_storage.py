"""Stand-in storages. Of a large one only the first bytes are kept, so gigabytes cost no RAM."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from typing import Any, ClassVar, MutableMapping

import _simulated_cuda as driver

from . import cuda

_LARGEST_WHOLE, _FIRST_BYTES = 16 * driver.MIB, 4096
_numbers = itertools.count(1)


class device:
    def __init__(self, name: device | str) -> None:
        self.type, _, index = str(name).partition(":")
        self.index = int(index or cuda.current_device()) if self.type == "cuda" else None

    def __repr__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"


class Memory:
    """What PyTorch keeps in native code."""

    living: ClassVar[MutableMapping[int, Memory]] = weakref.WeakValueDictionary()

    def __init__(self, size: int, place: device, buffer: Any = None) -> None:
        self.size, self.device, self.number = max(size, 4), place, next(_numbers)
        self._kept = self.size if self.size <= _LARGEST_WHOLE else _FIRST_BYTES
        self.tensors: weakref.WeakSet[Any] = weakref.WeakSet()
        index = place.index if size else None
        self.block = None if index is None else cuda.allocate(self, index, self.size)
        self._buffer = ctypes.c_char.from_buffer(
            buffer or bytearray(1 if self.block else self._kept)
        )
        self.address = self.block.address if self.block else ctypes.addressof(self._buffer)
        self.living[self.number] = self

    def read(self) -> bytes:
        content = ctypes.create_string_buffer(self._kept)
        self._copy(ctypes.addressof(content), self.address, len(content))
        return content.raw

    def write(self, content: bytes) -> None:
        if self.block:
            self.block.zero()  # Or parking would copy the rest, which is poisoned, to RAM.
        self._copy(self.address, content, len(content))

    def _copy(self, target: int, source: int | bytes, size: int) -> None:
        if self.block:
            self.block.work()
            origin = source if isinstance(source, bytes) else ctypes.c_void_p(source)
            driver.call("cuMemcpy", ctypes.c_void_p(target), origin, ctypes.c_size_t(size))
        else:
            ctypes.memmove(target, source, size)


_device = device


class UntypedStorage:
    def __init__(self, source: int | Memory, device: str = "cpu") -> None:
        self.memory = source if isinstance(source, Memory) else Memory(source, _device(device))
        self.device, self._cdata = self.memory.device, self.memory.number

    def data_ptr(self) -> int:
        return self.memory.address

    def nbytes(self) -> int:
        return self.memory.size

    def _weak_ref(self) -> int:
        return self._cdata

    @staticmethod
    def _expired(number: int) -> bool:
        return number not in Memory.living

    @staticmethod
    def _free_weak_ref(number: int) -> None:
        """Numbers are never reused."""
