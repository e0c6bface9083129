"""The hooks in the frameworks by which a process takes turns, in a kernel and in a script alike."""

from __future__ import annotations

import sys
from contextlib import suppress
from ctypes import CDLL, c_bool, c_size_t
from typing import Any

from .first_use import FirstUse
from .imports import is_imported
from .sizing import Sizing

_CURRENT_DEVICE = -1


class Hooks:
    """Hooks each framework once it has been imported."""

    def __init__(self, first_use: FirstUse) -> None:
        #: The native part. Without it, no allocation waits.
        self.native: Any = None
        #: Whether its allocations wait, for each framework for which that has been tried.
        self.can_wait: dict[str, bool] = {}
        self._first_use = first_use
        self._sizing = Sizing(lambda device: self.native.share_of_gpu(device))

    def load(self, library: str) -> None:
        """Load the native part, if that is possible."""
        with suppress(OSError):
            native = self.native = self.native or CDLL(library)
            native.attach.restype = native.is_short.restype = c_bool
            native.share_of_gpu.restype = c_size_t

    def install(self) -> None:
        """Install the hooks, as far as the imports so far allow."""
        self._first_use.watch()
        if self.native and "pytorch" not in self.can_wait and "torch._C" in sys.modules:
            self.can_wait["pytorch"] = self.native.attach()
        if self.can_wait.get("pytorch"):
            self._sizing.watch()
        if self.native and "cupy" not in self.can_wait and is_imported("cupy"):
            cupy = sys.modules["cupy"]
            if not getattr(cupy.__spec__, "_initializing", False):
                self.can_wait["cupy"] = False
                with suppress(Exception):
                    self.can_wait["cupy"] = _hook_cupy(cupy, self.native)

    def remove(self) -> None:
        """Take out the hooks in Python. Those of the native part stay."""
        self._first_use.stop()
        self._sizing.stop()
        if self.can_wait.get("cupy"):
            cupy = sys.modules["cupy"]
            if getattr(cupy.cuda.get_allocator(), "__module__", None) == __name__:
                cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
        self.can_wait = {}


def _hook_cupy(cupy: Any, native: Any) -> bool:
    """Let CuPy's allocations wait, unless the user has chosen an allocator. Return whether so."""
    pool = cupy.get_default_memory_pool()
    if id(getattr(cupy.cuda.get_allocator(), "__self__", None)) != id(pool):
        return False

    def malloc(size: int, attempt: int = 0, connection: int = -1) -> Any:
        __tracebackhide__ = True
        try:
            try:
                return pool.malloc(size)
            finally:
                if connection >= 0:
                    native.end_turn(connection)
        except MemoryError:
            if pool.get_limit():  # The user's own limit, which no room on the GPU would lift.
                raise
            connection = native.wait_for_room(_CURRENT_DEVICE, c_size_t(size), attempt, False)
            if connection < 0:
                raise
        return malloc(size, attempt + 1, connection)

    cupy.cuda.set_allocator(malloc)
    return True
