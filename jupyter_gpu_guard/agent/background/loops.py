"""Tells the tasks, callbacks and sockets of an event loop that may touch tensors."""

from __future__ import annotations

import asyncio
from typing import Any, Iterator

from .known import Code, unwrapped

#: What tornado calls when a future ends. Whatever ends that future is judged by itself.
_TORNADO_PLUMBING = ("<lambda>", "_discard_future_result")


def work_on_loop(loop: Any) -> Iterator[str]:
    """Name the work on a loop, which may be running on another thread."""
    if not isinstance(loop, asyncio.BaseEventLoop):
        yield f"an event loop of {type(loop).__module__}"
        return
    for task in asyncio.all_tasks(loop):
        if code := _first_unknown(task.get_coro()):
            yield f"a task that runs {code}"
    private: Any = loop
    for handle in [*private._ready.copy(), *private._scheduled.copy()]:
        if code := _unknown_callback(handle):
            yield f"a callback that runs {code}"
    for handle in _socket_handlers(loop):
        if code := _unknown_callback(handle):
            yield f"a socket that is handled by {code}"
    if getattr(loop, "_accept_futures", None):  # Windows' own kind of loop keeps them there.
        yield "a server"


def _first_unknown(coroutine: Any) -> Code | None:
    """Return the outermost call of a task that is neither harmless nor asyncio's."""
    if not hasattr(coroutine, "cr_frame"):
        return Code.of_callable(coroutine)
    while frame := getattr(coroutine, "cr_frame", None):
        code = Code.of_frame(frame)
        if not (code.is_harmless or code.is_in(["asyncio"])):
            return code
        # Beneath a request that the kernel handles is a cell, and not background work.
        coroutine = None if code.is_in(["ipykernel"]) else coroutine.cr_await
    return None


def _socket_handlers(loop: Any) -> list[Any]:
    selector = getattr(loop, "_selector", None)
    keys = list(getattr(selector, "_fd_to_key", {}).values())
    return [handle for key in keys for handle in key.data if handle]


def _unknown_callback(handle: Any) -> Code | None:
    callback, arguments = handle._callback, handle._args
    if callback is None:  # It has been cancelled.
        return None
    callback = _inside_wrappers(callback, arguments or ())
    owner, code = getattr(callback, "__self__", None), Code.of_callable(callback)
    if callback is None or isinstance(owner, asyncio.Task):
        return None
    if code.is_in(["asyncio"]) and (protocol := getattr(owner, "_protocol", None)) is not None:
        code = Code.of_callable(protocol)
        return None if code.is_harmless else code
    if code.is_in(["asyncio"]):
        return code if code.name == "_accept_connection" else None
    is_plumbing = code.module == "tornado.ioloop" and code.name in _TORNADO_PLUMBING
    return None if code.is_harmless or is_plumbing else code


def _inside_wrappers(callback: Any, arguments: tuple[Any, ...]) -> Any:
    """Return the function that tornado or ZeroMQ will call on this callback's behalf."""
    while True:
        callback = unwrapped(callback)
        code, owner = Code.of_callable(callback), getattr(callback, "__self__", None)
        if code == ("tornado.ioloop", "_run_callback") and arguments:
            callback = arguments[0]
        elif code == ("tornado.platform.asyncio", "_handle_events") and arguments:
            callback = vars(owner)["handlers"].get(arguments[0], (None, None))[1]
        elif code == ("tornado.ioloop", "_run"):  # A PeriodicCallback.
            callback = vars(owner)["callback"]
        elif code == ("zmq.eventloop.zmqstream", "_handle_events"):
            callback = vars(owner).get("_recv_callback")
        else:
            return callback
        arguments = ()
