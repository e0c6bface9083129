"""Runs one cell in a forked copy of the kernel, and shows its output as the kernel's own."""

from __future__ import annotations

import asyncio
import gc
import inspect
import io
import logging
import os
import pickle
import signal
import stat
import sys
import threading
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Callable, Dict

from ..tensors.read_only import make_parked_tensors_read_only

Content = Dict[str, Any]

#: The copy is interrupted along with the kernel, and has this long to end by itself.
_GRACE_SECONDS = 2
_POLL_SECONDS = 0.1
#: Widgets' messages are left out, since the kernel's widgets do not change.
_OUTPUTS = {"stream", "display_data", "update_display_data", "execute_result", "error"}
_OUTPUTS |= {"clear_output"}
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_REPLY = "execute_reply"
_DIED = "The temporary copy of the kernel ended before the cell did. The kernel is unharmed."


class CannotForkError(Exception):
    """No copy of the kernel could be made, and the message says why."""


def run_in_fork(
    kernel: Any, execute: Callable[..., Any], call: inspect.BoundArguments, note: str
) -> Content:
    """Return the reply of ``execute`` in the copy. ``note`` is shown after the cell's output."""
    sys.stdout.flush()
    sys.stderr.flush()
    reader, writer = Pipe(duplex=False)
    with reader, writer:
        pid = _fork()
        if pid == 0:
            sender = _Sender(writer)
            try:
                reader.close()
                _run_as_copy(kernel, execute, call, sender)
            except BaseException:
                sender.send("stream", {"name": "stderr", "text": traceback.format_exc()})
            finally:
                os._exit(0)
        writer.close()
        try:
            reply = _relay(kernel, reader)
        finally:
            _end(pid)
    shown = {"text/plain": note, "text/markdown": f"_{note}_"}
    _publish(kernel, "display_data", {"data": shown, "metadata": {}})
    shell, code = kernel.shell, call.arguments["code"]
    if call.arguments.get("store_history", True):
        shell.history_manager.store_inputs(shell.execution_count, code)
        shell.execution_count += 1
    return {**reply, "execution_count": shell.execution_count - 1}


def _fork() -> int:
    fork: Callable[[], int] | None = getattr(os, "fork", None)
    if fork is None:
        raise CannotForkError("this system cannot make a temporary copy of a kernel.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Every kernel has threads, which Python warns of.
            return fork()
    except OSError as error:
        raise CannotForkError(
            f"a temporary copy of the kernel failed to start ({error})."
        ) from None


def _end(pid: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # The user's handler of SIGCHLD may have collected it.
            if os.waitpid(pid, os.WNOHANG) == (0, 0):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _relay(kernel: Any, reader: Any) -> Content:
    """Publish the copy's output until its reply comes, or it dies or ignores an interrupt."""
    deadline, name = float("inf"), "KernelParked"
    while time.monotonic() < deadline:
        try:
            if reader.poll(_POLL_SECONDS):
                kind, content = pickle.loads(reader.recv_bytes())
                if kind == _REPLY:
                    return dict(content)
                _publish(kernel, kind, content)
        except KeyboardInterrupt:
            deadline, name = min(deadline, time.monotonic() + _GRACE_SECONDS), "KeyboardInterrupt"
        except (EOFError, OSError, pickle.UnpicklingError):
            break
    error = {"ename": name, "evalue": _DIED, "traceback": [f"{name}: {_DIED}"]}
    _publish(kernel, "error", error)
    return {"status": "error", **error}


def _publish(kernel: Any, kind: str, content: Content) -> None:
    if kind == "stream":
        # The kernel's stream joins small writes, which a server would drop as too many messages.
        getattr(sys, content["name"]).write(content["text"])
        return
    sys.stdout.flush()
    sys.stderr.flush()
    topic = f"kernel.{kernel.ident}.{kind}".encode()
    kernel.send_response(kernel.iopub_socket, kind, content, ident=topic)


def _run_as_copy(
    kernel: Any, execute: Callable[..., Any], call: inspect.BoundArguments, sender: _Sender
) -> None:
    # The kernel's garbage is not the copy's to finalize: that could delete a temporary file.
    gc.disable()
    files = [value for value in gc.get_objects() if type(value) is io.FileIO and not value.closed]
    gc.freeze()
    gc.enable()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _detach(kernel, sender)
    keep = {1, 2, sender.descriptor, *_log_descriptors()}
    _detach_descriptors(keep)
    for file in files:
        # A buffer would otherwise take the cell's writes, and lose them without an error.
        with suppress(OSError):
            if file.writable() and file.fileno() not in keep:
                file.close()
    make_parked_tensors_read_only()
    call.arguments["allow_stdin"] = False
    reply = asyncio.new_event_loop().run_until_complete(execute(*call.args, **call.kwargs))
    for made_here in gc.get_objects():
        if type(made_here) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                made_here.flush()
    # A payload could tell the client that the kernel exits.
    sender.send(_REPLY, {**reply, "payload": []})


def _detach(kernel: Any, sender: _Sender) -> None:
    """Keep the copy off the kernel's sockets and history file, and off its threads' locks."""
    kernel.session.send = sender.send_for_session
    for name in ("stdout", "stderr"):
        # Logging's handlers go on writing to the old stream.
        if hasattr(old := getattr(sys, name), "_buffer_lock"):
            old._buffer_lock = threading.RLock()
        setattr(sys, name, _Stream(name, sender))
    history = kernel.shell.history_manager
    history.db_input_cache_lock, history.db_output_cache_lock = threading.Lock(), threading.Lock()
    history.writeout_cache = history._restart_thread_if_stopped = lambda *_, **__: None
    # Hooks such as wandb's wait for threads that the copy lacks. Matplotlib's shows the figures.
    vars(kernel.shell.events).pop("trigger", None)
    for hooks in kernel.shell.events.callbacks.values():
        hooks[:] = [hook for hook in hooks if "matplotlib" in str(getattr(hook, "__module__", ""))]


def _log_descriptors() -> list[int]:
    """Return those of logging's files. It flushes each record, so two processes can share one."""
    handlers = [reference() for reference in vars(logging)["_handlerList"]]
    streams = [each.stream for each in handlers if isinstance(each, logging.FileHandler)]
    return [stream.fileno() for stream in streams if stream and not stream.closed]


def _detach_descriptors(keep: set[int]) -> None:
    """Keep the copy from taking the kernel's input, or writing to the files that it has open.

    That input may be a DataLoader's next batch. In a file, the copy would repeat what the kernel
    has buffered, or write where the kernel is going to.
    """
    if sys.platform == "win32":
        return
    unusable = os.open("/", os.O_RDONLY)
    for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()} - keep:
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode):
                os.dup2(unusable, descriptor, inheritable=False)
            elif stat.S_ISREG(mode):
                # A fork shares the position in a file, unless that is opened again.
                own = os.open(f"/dev/fd/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)


class _Sender:
    """The copy's end of the pipe to the kernel."""

    def __init__(self, writer: Any) -> None:
        self.descriptor: int = writer.fileno()
        self._writer = writer
        self._lock = threading.RLock()

    def send(self, kind: str, content: Content) -> None:
        with self._lock:
            self._writer.send_bytes(pickle.dumps((kind, content)))

    def send_for_session(
        self, stream: object, msg_or_type: Any, content: Any = None, *_: object, **__: object
    ) -> None:
        """Stand in for ``Session.send``, which takes a whole message or its type and content."""
        kind = msg_or_type
        if isinstance(msg_or_type, dict):
            kind, content = msg_or_type["header"]["msg_type"], msg_or_type["content"]
        if kind in _OUTPUTS:
            # A page could not find a widget that only the copy has, so it gets the widget's text.
            content.get("data", {}).pop(_WIDGET_VIEW, None)
            self.send(kind, content)


class _Stream(io.TextIOBase):
    """The copy's ``sys.stdout`` or ``sys.stderr``."""

    encoding = "utf-8"

    def __init__(self, name: str, sender: _Sender) -> None:
        self.name = name
        self._sender = sender

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        self._sender.send("stream", {"name": self.name, "text": str.__str__(text)})
        return len(text)
