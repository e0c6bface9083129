"""Finds the work that goes on between a kernel's cells, and could run on its parked tensors.

It fails closed: whatever is not in ``known`` counts. It calls none of the user's code.
"""

from __future__ import annotations

import signal
import sys
from asyncio import AbstractEventLoop
from typing import Any

from .loops import work_on_loop
from .threads import working_threads

#: IPython's names for what needs no event loop of its own.
_NO_GUI = (None, "asyncio", "inline", "ipympl", "nbagg", "notebook", "webagg", "widget")


def background_work(shell: Any, loop: AbstractEventLoop) -> list[str]:
    """Name each piece of work for a person, as in "a thread that runs train"."""
    names = {name for name, _ in working_threads()}
    names.update(work_on_loop(loop))
    if (gui := getattr(shell, "active_eventloop", None)) not in _NO_GUI:
        names.add(f"the {gui} event loop")
    if sys.platform != "win32" and signal.getitimer(signal.ITIMER_REAL)[0]:
        names.add("an alarm signal")
    return sorted(names)
