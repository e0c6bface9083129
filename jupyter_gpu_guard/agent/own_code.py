"""Whether the notebook's own code goes on between its cells."""

from __future__ import annotations

import asyncio
import sys
import threading
from types import FrameType
from typing import Any, Iterator


def runs_in_background(names: dict[str, Any], loop: asyncio.AbstractEventLoop) -> bool:
    """In a thread, a timer or a task. ``names`` are the notebook's globals."""
    timers = (one for one in threading.enumerate() if isinstance(one, threading.Timer))
    if any(getattr(timer.function, "__globals__", None) is names for timer in timers):
        return True
    return any(frame.f_globals is names for frame in _frames(loop))


def _frames(loop: asyncio.AbstractEventLoop) -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            yield frame
            frame = frame.f_back
    for task in asyncio.all_tasks(loop):
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            yield frame
            awaited = awaited.cr_await
