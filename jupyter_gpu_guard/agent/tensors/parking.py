"""Parks a kernel's tensors and resumes them. It runs on the main thread, with the gate closed."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from traceback import clear_frames
from typing import Any

from .. import memory
from ..frameworks import loaded_frameworks
from ..frameworks.pytorch import PyTorch
from ..namespace import is_frozen
from ..patches import Patches
from ..protocol import Content, RefusedError
from .census import on_the_heap, refuse_if_addresses_are_kept
from .exclusion import refuse_if_a_thread_keeps_the_gil
from .mover import Mover
from .proof import prove

_FROZEN = "gc.freeze() hides its tensors. Run gc.unfreeze() first."


class TensorParking:
    def __init__(self) -> None:
        self._pytorch = next(one for one in loaded_frameworks() if isinstance(one, PyTorch))
        self._torch = self._pytorch.module
        self._mover = Mover(self._pytorch)
        self._patches: Patches | None = None
        self._proven: set[int] = set()
        self._freed: Counter[int] = Counter()

    @property
    def is_parked(self) -> bool:
        return self._patches is not None

    def room_needed(self) -> dict[int, int]:
        """By ordinal. It did fit into what it gave up, so it asks for no more than that."""
        needed = self._mover.room_needed()
        return {ordinal: min(needed[ordinal], freed) for ordinal, freed in self._freed.items()}

    def park(self, devices: dict[int, str | None]) -> Content:
        """If it raises, nothing is parked."""
        reserved = self._reserved(devices)
        try:
            stays, trouble = self._move_out(devices), None
        except BaseException as error:
            clear_frames(error.__traceback__)  # They hold tensors.
            trouble = f"{type(error).__name__}: {error}"
            if self._patches is None or self._take_back():
                if isinstance(error, RefusedError):
                    raise RefusedError(error.reason, str(error)) from None
                raise RefusedError("failed", f"Nothing was moved. {trouble}") from None
            stays = Counter()
        self._torch._C._cuda_clearCublasWorkspaces()
        memory.drop_plans()
        memory.empty_caches(devices, None)
        self._freed = Counter(reserved)
        self._freed.subtract(self._reserved(devices))
        return {"stays": dict(stays), "trouble": trouble}

    def resume(self, devices: dict[int, str | None]) -> None:
        """If it raises, what has not come back is whole and parked."""
        if self._patches is None:
            return
        try:
            self._mover.move_back(self._roots)
        except BaseException as error:
            clear_frames(error.__traceback__)  # They hold the room that was taken.
            memory.empty_caches(devices, None)
            if isinstance(error, self._torch.OutOfMemoryError):
                raise RefusedError("no_room", "There is no room for its tensors.") from None
            raise
        self._patches.undo()
        self._patches, self._freed = None, Counter()

    def _move_out(self, devices: dict[int, str | None]) -> Counter[str]:
        refuse_if_a_thread_keeps_the_gil()
        found, kinds = self._search()
        refuse_if_addresses_are_kept(self._torch, kinds)
        for ordinal in sorted(self._reserved(devices).keys() - self._proven):
            prove(self._pytorch, ordinal)
            self._proven.add(ordinal)
        self._patches = Patches()
        self._patches.set_class_attribute(PyTorch, "parked_from", staticmethod(self._mover.home_of))
        return self._mover.move_out(lambda: found)

    def _take_back(self) -> bool:
        with suppress(Exception):
            self.resume({})
        return self._patches is None

    def _roots(self) -> list[Any]:
        return self._search()[0]

    def _search(self) -> tuple[list[Any], list[type]]:
        if is_frozen():
            raise RefusedError("unsafe", _FROZEN)
        return on_the_heap(self._pytorch)

    def _reserved(self, devices: dict[int, str | None]) -> dict[int, int]:
        pools = self._pytorch.pools(list(devices))
        return {pool.ordinal: pool.reserved_bytes for pool in pools if pool.reserved_bytes}
