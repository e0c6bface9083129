"""Keeps the user's threads away from a storage between its copy and the switch to that."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import contextmanager
from types import FrameType
from typing import Callable, Iterator

from ..protocol import RefusedError
from ..threads import switch_interval, undisturbed

#: A thread that one of these has started touches no tensor while the gate is closed.
_KERNELS_OWN = {"IPython", "ipykernel", "ipykernel_launcher", "runpy", "tqdm", "zmq", "debugpy"}
_KERNELS_OWN |= {"pydevd", "_pydevd_bundle", "_pydev_bundle", __name__.partition(".")[0]}
#: Unless it runs code of these modules, as a thread does that starts under the debugger.
_USERS_CODE = {"__main__", "IPython.lib.backgroundjobs"}
#: A thread whose innermost frame is in one of these is not inside an operator of PyTorch's.
_WAITING = {"threading", "queue", "selectors", "socket", "ssl", "concurrent", "multiprocessing"}
_QUIET_SECONDS = 0.05
_PATIENCE_SECONDS = 3
_ALONE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 5.0, 256 * 2**20
#: The rest of the time is for the switch, which follows the check.
_SAFE_SHARE = 0.8
#: On a crowded machine, a thread may miss its chance at the GIL during one.
_NAPS, _NAP_SECONDS = 10, 0.002
_COMPUTING = "One of its threads is in the middle of a computation."
_TOO_SLOW = "Copying took longer than its threads can be kept waiting."


def has_users_threads() -> bool:
    return bool(_users_threads())


@contextmanager
def alone(size: int = 0) -> Iterator[Callable[[], object]]:
    """Keep other threads from running Python for as long as copying ``size`` bytes may take.

    None is left in the middle of an operator. It yields a check, which raises if the time is up.
    The time is short because a thread that never gives up the GIL gets as long for itself.
    """
    seconds = _ALONE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
    with undisturbed(seconds):
        deadline = time.monotonic() + seconds * _SAFE_SHARE

        def refuse_if_disturbed() -> None:
            if time.monotonic() > deadline:
                raise RefusedError("busy", _TOO_SLOW)

        if any(_package(frame) not in _WAITING for frame in _users_threads()):
            _wait_for_quiet()
        yield refuse_if_disturbed


def refuse_if_a_thread_keeps_the_gil() -> None:
    """Refuse a park beside such a thread, which would hold up the kernel at every step."""
    if not has_users_threads():
        return
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with switch_interval(_PATIENCE_SECONDS):
        for _ in range(_NAPS):
            if (began := time.monotonic()) > deadline:
                return
            time.sleep(_NAP_SECONDS)
            if time.monotonic() - began > _PATIENCE_SECONDS:
                raise RefusedError("busy", _COMPUTING)


def _wait_for_quiet() -> None:
    """An operator runs without the GIL. Once it ends, its thread waits for that, using no CPU."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        own, everyones = time.thread_time(), time.process_time()
        # Sleeping would give up the GIL. And while we get the CPU, so does whoever else wants it.
        while (spent := time.thread_time() - own) < _QUIET_SECONDS:
            pass
        if time.process_time() - everyones - spent < _QUIET_SECONDS / 10:
            return
    raise RefusedError("busy", _COMPUTING)


def _users_threads() -> list[FrameType]:
    """The innermost frame of each."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # It would make a cycle, which keeps the callers' variables.
    frames.pop(threading.main_thread().ident or 0, None)
    return [frame for frame in frames.values() if not _is_kernels(frame)]


def _is_kernels(frame: FrameType | None) -> bool:
    starter = ""
    while frame:
        if _module(frame) in _USERS_CODE:
            return False
        starter = starter if _package(frame) == "threading" else _package(frame)
        frame = frame.f_back
    return starter in _KERNELS_OWN


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
