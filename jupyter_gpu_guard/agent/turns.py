"""The kernel's side of taking turns: room is made before a cell, and allocations wait for it."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from ctypes import CDLL, c_bool, c_size_t
from typing import TYPE_CHECKING, Any, Callable

from .gate import Gate
from .imports import imported_frameworks, is_imported

if TYPE_CHECKING:
    from .core import Host

#: A cell that starts this soon after the last one does not ask, unless another kernel has since.
_TURN_SECONDS = 1
_SILENT_SECONDS = 3
_SERVERS = ("vllm", "sglang")


class Turns:
    def __init__(self, host: Host, gate: Gate, tell: Callable[..., None]) -> None:
        self.is_on = False
        #: Until it is heard from again, no cell waits for it.
        self.guard_is_silent = False
        self._host = host
        self._gate = gate
        self._tell = tell
        self._native: Any = None
        #: Whether its allocations wait, for each framework for which that has been tried.
        self._hooked: dict[str, bool] = {}
        self._asked_for: set[str] = set()
        self._turn_until = 0.0
        self._heard_at = 0.0
        self._room_made = threading.Event()

    @property
    def is_short(self) -> bool:
        """An allocation waits, so that asking PyTorch anything would block with the GIL held."""
        return bool(self._native and self._native.is_short())

    def start(self, launch: str, socket: str | None, library: str) -> None:
        if socket and not self._native:
            with suppress(OSError):
                self._native = CDLL(library)
                self._native.attach.restype = self._native.is_short.restype = c_bool
        if socket and self._native:
            self._native.take_turns(socket.encode(), launch.encode())
        self.is_on = True
        self._fit()

    def stop(self) -> None:
        self.is_on, self._gate.before_cell = False, None
        self._room_made.set()
        self._host.remove_gate()
        if self._native:
            self._native.stop_taking_turns()
        if self._hooked.get("cupy"):
            cupy = sys.modules["cupy"]
            if getattr(cupy.cuda.get_allocator(), "__module__", None) == __name__:
                cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
        self._hooked = {}

    def hear(self, turn: str) -> None:
        """It is ``coming``, ``yours`` or ``over``."""
        self._heard_at = time.monotonic()
        self._turn_until = self._heard_at + _TURN_SECONDS if turn == "yours" else 0
        if turn == "yours":
            self._room_made.set()

    def on_any_import(self) -> None:
        """A framework may be used in the very cell that imports it."""
        gate = self._gate
        is_cells = (
            threading.get_ident() == threading.main_thread().ident and gate.main.runs_user_code
        )
        if self.is_on and is_cells and not gate.closed:
            is_new = not self._asked_for.issuperset(frameworks := _frameworks())
            self._asked_for.update(frameworks)
            self._fit()
            if is_new:
                self._ask_for_room()

    def _before_cell(self) -> None:
        now = time.monotonic()
        if now < self._turn_until:
            self._turn_until = now + _TURN_SECONDS
        else:
            self._ask_for_room()
        if "cupy" not in self._hooked:
            self._fit()

    def _ask_for_room(self) -> None:
        if self.guard_is_silent:
            return
        self._asked_for.update(frameworks := _frameworks())
        # PyTorch's hook goes in later in its import.
        expected = {"pytorch": self._native is not None, **self._hooked}
        self._room_made.clear()
        self._heard_at = time.monotonic()
        self._tell("room_wanted", cannot_wait=[one for one in frameworks if not expected.get(one)])
        while not (self._room_made.wait(0.1) or self.guard_is_silent):
            self.guard_is_silent = time.monotonic() - self._heard_at > _SILENT_SECONDS

    def _fit(self) -> None:
        """Put in whatever can go in by now."""
        if not self._gate.before_cell and _frameworks():
            self._gate.before_cell = self._before_cell
            self._host.fit_gate(lambda: None)
        if self._native and "pytorch" not in self._hooked and "torch._C" in sys.modules:
            self._hooked["pytorch"] = self._native.attach()
        if self._native and "cupy" not in self._hooked and is_imported("cupy"):
            cupy = sys.modules["cupy"]
            if not getattr(cupy.__spec__, "_initializing", False):
                self._hooked["cupy"] = False
                with suppress(Exception):
                    self._hooked["cupy"] = _hook_cupy(cupy, self._native)


def _frameworks() -> list[str]:
    return [*imported_frameworks(), *filter(is_imported, _SERVERS)]


def _hook_cupy(cupy: Any, native: Any) -> bool:
    """An allocator that the user has chosen is left alone."""
    pool = cupy.get_default_memory_pool()
    if id(getattr(cupy.cuda.get_allocator(), "__self__", None)) != id(pool):
        return False

    def malloc(size: int, attempt: int = 0, line: int = -1) -> Any:
        __tracebackhide__ = True
        try:
            try:
                return pool.malloc(size)
            finally:
                if line >= 0:
                    native.end_turn(line)
        except MemoryError:
            line = -1 if pool.get_limit() else native.wait_for_room(-1, c_size_t(size), attempt)
            if line < 0:
                raise
        return malloc(size, attempt + 1, line)

    cupy.cuda.set_allocator(malloc)
    return True
