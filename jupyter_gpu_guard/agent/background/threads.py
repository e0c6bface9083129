"""Tells the threads that may touch tensors from those that are known not to."""

from __future__ import annotations

import sys
import threading
from asyncio import AbstractEventLoop
from types import FrameType
from typing import Any, Iterator

from .known import Code
from .loops import work_on_loop

#: These only start a thread's real work. ipykernel 6 and the tracers wrap every thread's ``run``.
_STARTERS = (
    *("threading", "decorator", "concurrent.futures.thread", "ipykernel.ipkernel"),
    *("_pydev_bundle.pydev_monkey", "sentry_sdk.integrations.threading"),
)
_POOLS = ("multiprocessing.pool", "multiprocess.pool")
_EXECUTORS = ("concurrent.futures.process", "joblib.externals.loky.process_executor")
_QUEUES = ("multiprocessing.queues", "multiprocess.queues", "joblib.externals.loky.backend.queues")
_IDLE_ANYIO_WORKER = [Code("anyio._backends._asyncio", "run"), Code("queue", "get")]
_POOL_WITH_WORK = "a pool with unfinished work"


def working_threads() -> list[tuple[str, FrameType]]:
    """Return the name and the innermost frame of each thread that may touch tensors."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would make a cycle, which keeps the callers' variables.
    frames.pop(threading.main_thread().ident or 0, None)
    threads = {thread.ident: thread for thread in threading.enumerate()}
    return [
        (name, frame)
        for ident, frame in frames.items()
        for name in _work_of(threads.get(ident), _stack(frame))
    ]


def _stack(frame: FrameType | None) -> list[Code]:
    """Return the thread's calls, outermost first."""
    calls = []
    while frame:
        calls.append(Code.of_frame(frame))
        frame = frame.f_back
    return calls[::-1]


def _work_of(thread: Any, stack: list[Code]) -> Iterator[str]:
    if _has_queued_work(thread):
        yield _POOL_WITH_WORK
    calls = [call for call in stack if not call.is_in(_STARTERS)]
    if not calls:
        yield from _work_of_waiting(thread, stack)
    elif users := [call for call in calls if call.module == "__main__"]:
        yield f"a thread that runs {users[0]}"
    elif loop := _loop_run_by(thread, calls[0]):
        yield from work_on_loop(loop)
    elif calls[0].is_in((*_POOLS, *_EXECUTORS)):
        if _has_unfinished_jobs(thread, calls[0]):
            yield _POOL_WITH_WORK
    elif calls[0].is_in(_QUEUES) and calls[0].name == "_feed":
        if not stack[-1].is_in(["threading"]):
            yield "a queue that is sending to another process"
    elif not (calls[0].is_harmless or calls == _IDLE_ANYIO_WORKER):
        yield f"a thread that runs {calls[0]}"


def _work_of_waiting(thread: Any, stack: list[Code]) -> Iterator[str]:
    """Name the work of a thread that is in no Python code of its own, by what it is to call."""
    if any(call.is_in(["concurrent.futures.thread"]) for call in stack):
        if stack[-1].name != "_worker":
            yield _POOL_WITH_WORK
    elif isinstance(thread, threading.Timer):
        code = Code.of_callable(thread.function)
        if not (code.is_harmless or thread.finished.is_set()):
            yield f"a timer that runs {code}"
    elif thread is not None:
        target = getattr(thread, "_target", None)
        code = Code.of_callable(type(thread).run if target is None else target)
        if not (code.is_harmless or code.is_in(["threading"])):
            yield f"a thread that runs {code}"


def _loop_run_by(thread: Any, first: Code) -> AbstractEventLoop | None:
    """Return the event loop of a subshell, or of a thread that does nothing but run one."""
    if type(thread).__module__ == "ipykernel.subshell":
        loop = getattr(getattr(thread, "io_loop", None), "asyncio_loop", None)
    elif first.is_in(["asyncio"]) and first.name == "run_forever":
        loop = getattr(getattr(thread, "_target", None), "__self__", None)
    else:
        return None
    return loop if isinstance(loop, AbstractEventLoop) else None


def _has_queued_work(thread: Any) -> bool:
    """Return whether it is a worker of a ``ThreadPoolExecutor`` that has calls yet to begin."""
    queues = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", None)
    queue = queues.get(thread) if queues and thread else None
    return queue is not None and not queue.empty()


def _has_unfinished_jobs(thread: Any, first: Code) -> bool:
    """Return whether a pool's helper has jobs to wait for. It runs their callbacks."""
    if first.is_in(_EXECUTORS):
        return bool(getattr(thread, "pending_work_items", True))
    # Its last argument is the pool's table of jobs, so this one thread answers for the pool.
    return first.name == "_handle_results" and bool(getattr(thread, "_args", [True])[-1])
