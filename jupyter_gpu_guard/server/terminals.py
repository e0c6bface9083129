"""The server's terminals, as roots of process trees."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil

from ..attribution.marks import LAUNCH_VARIABLE, new_mark
from ..attribution.owners import Root
from ..identity import process_clock, start_of

_REMEMBERED = 32


class Terminals:
    """Follows a terminal manager's shells."""

    def __init__(self) -> None:
        self._ended: deque[Root] = deque(maxlen=_REMEMBERED)
        self._roots: dict[tuple[str, int], Root] = {}

    def roots(self, manager: Any) -> list[Root]:
        """Return the live shells, and the latest that ended, whose jobs may be leftovers."""
        # A job that keeps the pseudo-terminal open keeps it listed after its shell has exited.
        shells = ((name, pty.ptyproc) for name, pty in manager.terminals.items())
        current = {(name, shell.pid) for name, shell in shells if shell.isalive()}
        for key in self._roots.keys() - current:
            self._ended.append(replace(self._roots.pop(key), ended=process_clock()))
        for name, pid in current - self._roots.keys():
            with suppress(psutil.Error):
                mark = psutil.Process(pid).environ().get(LAUNCH_VARIABLE) or new_mark("terminal")
                if started := start_of(pid):
                    root = Root(mark, "terminal", f"Terminal {name}", pid, started, name=name)
                    self._roots[name, pid] = root
        return [*self._roots.values(), *self._ended]
