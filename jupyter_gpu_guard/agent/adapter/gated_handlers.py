"""Puts every message that can run the user's code through the gate.

A CUDA call in a parked kernel blocks, often with the GIL held, and even a ``__repr__`` can make
one. While the gate is closed, what a person runs waits for a resume. What clients send on their
own is answered without the user's objects, or kept for later.

The patches are in only while the gate is closed. Each returns the original's coroutine instead
of awaiting it, so that no frame of ours is under a cell.
"""

from __future__ import annotations

import threading
from collections import deque
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Callable, Dict

from ..gate import Gate
from ..patches import Patches

Message = Dict[str, Any]

_PARKED = "The kernel is parked. Run a cell to resume it."
_INTERRUPTED = "The cell did not run: it was interrupted while it waited for its kernel."
_MAX_DEFERRED = 1000
_HARMLESS_DEBUG_COMMANDS = {
    "configurationDone",
    "debugInfo",
    "disconnect",
    "dumpCell",
    "setBreakpoints",
    "setExceptionBreakpoints",
    "source",
}


class GatedHandlers:
    def __init__(self, kernel: Any, gate: Gate) -> None:
        self._kernel = kernel
        self._gate = gate
        self._deferred: deque[Callable[[], None]] = deque(maxlen=_MAX_DEFERRED)
        self._patches = Patches()

    def close(self) -> None:
        self.leave_if_open()
        handlers = self._kernel.shell_handlers
        with self._patches.together():
            self._wrap("do_execute", self._execute)
            self._wrap("do_complete", self._complete)
            self._wrap("do_inspect", self._inspect)
            self._wrap("do_debug_request", self._debug)
            self._wrap("do_shutdown", self._shutdown)
            for kind in ("comm_open", "comm_msg", "comm_close"):
                self._patches.set_item(handlers, kind, partial(self._comm, handlers[kind]))
        self._gate.close()

    def leave_if_open(self) -> None:
        """Take the patches out, and deliver what was kept for later."""
        if not self._gate.closed:
            self._patches.undo()
            with suppress(IndexError):
                while True:
                    self._deferred.popleft()()

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(self._kernel, name)
        # ipykernel reads these methods' signatures, which wraps preserves.
        self._patches.set_method(self._kernel, name, wraps(original)(partial(wrapper, original)))

    def _admits(self, *, wait: bool) -> bool:
        admitted = self._gate.admits(wait=wait)
        if admitted:
            self.leave_if_open()
        return admitted

    def _execute(self, original: Any, code: str, silent: bool, *args: Any, **kw: Any) -> Any:
        # The control thread must stay free to open the gate.
        wait = not silent and threading.current_thread() is not self._kernel.control_thread
        if self._admits(wait=wait):
            return original(code, silent, *args, **kw)
        name, text = ("KeyboardInterrupt", _INTERRUPTED) if wait else ("KernelParked", _PARKED)
        error = {"ename": name, "evalue": text, "traceback": [f"{name}: {text}"]}
        if wait:
            topic = f"kernel.{self._kernel.ident}.error".encode()
            self._kernel.send_response(self._kernel.iopub_socket, "error", error, ident=topic)
        return _reply(status="error", execution_count=None, **error)

    def _complete(self, original: Any, code: str, cursor_pos: int) -> Any:
        if not self._gate.closed:
            return original(code, cursor_pos)
        span = {"cursor_start": cursor_pos, "cursor_end": cursor_pos}
        return _reply(status="ok", matches=[], metadata={}, **span)

    def _inspect(self, original: Any, *args: Any, **kw: Any) -> Any:
        if not self._gate.closed:
            return original(*args, **kw)
        return _reply(status="ok", found=True, data={"text/plain": _PARKED}, metadata={})

    def _debug(self, original: Any, request: Message) -> Any:
        if not self._gate.closed or request["command"] in _HARMLESS_DEBUG_COMMANDS:
            return original(request)
        return _reply(
            type="response",
            request_seq=request["seq"],
            command=request["command"],
            success=False,
            message=_PARKED,
            body={"variables": [], "modules": []},
        )

    def _shutdown(self, original: Any, restart: bool) -> Any:
        self._gate.abandon()
        return original(restart)

    def _comm(self, original: Any, stream: object, identity: object, message: Message) -> Any:
        deliver = partial(original, stream, identity, message)
        wait = _is_gesture(message["content"])
        if _only_reads_widgets(message["content"]) or self._admits(wait=wait):
            return deliver()
        if not wait:
            self._deferred.append(deliver)
            # The gate may have opened since it was asked.
            self.leave_if_open()
        return None


async def _reply(**content: object) -> Message:
    return content


def _only_reads_widgets(content: Message) -> bool:
    """Whether this is how a page that loads asks ipywidgets for what to draw."""
    opens = content.get("target_name") == "jupyter.widget.control"
    return opens or _field(content, "data", "method") in ("request_state", "request_states")


def _is_gesture(content: Message) -> bool:
    """Whether a person pressed or changed a widget."""
    state = _field(content, "data", "state")
    changed = isinstance(state, dict) and ("value" in state or "index" in state)
    return changed or _field(content, "data", "content", "event") in ("click", "submit")


def _field(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
