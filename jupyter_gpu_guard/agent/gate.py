"""Where a parked kernel holds the user's code."""

from __future__ import annotations

import threading
from typing import Callable


class Gate:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self.closed = False
        self._tell = tell
        self._changed = threading.Condition()
        self._abandoned = False
        # A set, not a count: leaving is then right wherever an interrupt struck.
        self._waiting: set[object] = set()

    @property
    def waiting(self) -> bool:
        return self.closed and bool(self._waiting)

    def admits(self, *, wait: bool) -> bool:
        """Whether the user's code may run. An interrupt ends the wait."""
        waiter = object()
        try:
            with self._changed:
                if self.closed and wait:
                    self._waiting.add(waiter)
                    self._tell("gate_waiting")
                    self._changed.wait_for(lambda: self._abandoned or not self.closed)
                return not self.closed
        except KeyboardInterrupt:
            if self._waiting == {waiter}:
                self._tell("gate_left")
            return False
        finally:
            self._waiting.discard(waiter)

    def close(self) -> None:
        self.closed = True

    def open(self) -> None:
        with self._changed:
            self.closed = False
            self._changed.notify_all()

    def abandon(self) -> None:
        """End every wait without opening, because the kernel is shutting down."""
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()
