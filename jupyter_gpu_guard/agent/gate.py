"""Where a kernel holds the user's code: all of it while parked, or a cell that waits for room."""

from __future__ import annotations

import signal
import threading
from collections import deque
from typing import Callable

from .threads import MainThread


class Gate:
    """Its events are ``gate_waiting``, and then ``gate_passed`` or ``gate_left``."""

    def __init__(
        self, tell: Callable[..., None], call_soon: Callable[[Callable[[], None]], None]
    ) -> None:
        #: The kernel is parked, or about to be.
        self.closed = False
        #: The next cell is to wait for room.
        self.holding = False
        # A set, not a count: leaving is then right wherever an interrupt struck.
        self._waiting: set[int] = set()
        self.main = MainThread(self._call_soon, self._waiting)
        self._tell = tell
        self._call_on_loop = call_soon
        self._changed = threading.Condition()
        self._abandoned = False
        self._turned_back = 0
        self._jobs: deque[Callable[[], None]] = deque()

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    def admits(self, *, is_cell: bool, cell_id: object = None) -> bool:
        """Wait until the user's code may run. An interrupt ends the wait, and the hold."""
        thread, turned_back, admitted = threading.get_ident(), self._turned_back, False
        try:
            while True:
                with self.main.working, self._changed:
                    if self._abandoned or turned_back != self._turned_back:
                        return False
                    if not (self.closed or (self.holding and is_cell)):
                        self._leave(thread, "gate_passed")
                        admitted = True
                        return True
                    if thread not in self._waiting:
                        self._waiting.add(thread)
                        self._tell("gate_waiting", cell_id=cell_id)
                self._wait(lambda: turned_back != self._turned_back, is_cell)
        except KeyboardInterrupt:
            self.holding &= not is_cell
            return False
        finally:
            if not admitted:
                self._leave(thread, "gate_left")

    def close(self) -> None:
        self.closed = True

    def hold(self) -> None:
        self.holding = True

    def open(self) -> None:
        with self._changed:
            self.closed = False
            self._changed.notify_all()

    def let_through(self) -> bool:
        """End the hold, if a cell is there to take its turn."""
        with self._changed:
            passes = self.waiting and not self.closed
            self.holding &= not passes
            self._changed.notify_all()
            return passes

    def turn_back(self) -> None:
        """End the hold, and let nothing that waits run."""
        with self._changed:
            self.holding = False
            self._turned_back += 1
            self._changed.notify_all()

    def abandon(self) -> None:
        """End every wait without opening, because the kernel is shutting down."""
        self._abandoned = True
        self.turn_back()

    def _leave(self, thread: int, event: str) -> None:
        if thread in self._waiting:
            self._waiting.discard(thread)
            if not self._waiting:
                self._tell(event)

    def _wait(self, is_turned_back: Callable[[], bool], is_cell: bool) -> None:
        """The main thread does the agent's work meanwhile, as it would between cells."""
        jobs = self._jobs if threading.current_thread() is threading.main_thread() else deque()
        with self._changed:
            self._changed.wait_for(
                lambda: jobs or is_turned_back() or not (self.closed or (self.holding and is_cell))
            )
        while jobs:
            _without_interrupt(jobs.popleft())

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with self._changed:
            if threading.main_thread().ident in self._waiting:
                self._jobs.append(callback)
                self._changed.notify_all()
                return
        self._call_on_loop(callback)


def _without_interrupt(job: Callable[[], None]) -> None:
    """An interrupt is meant for the wait, so it is put off until the job is done."""
    interrupts: list[object] = []
    handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    try:
        job()
    finally:
        signal.signal(signal.SIGINT, handler)
    if interrupts:
        raise KeyboardInterrupt
