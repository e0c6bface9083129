"""Our own connection to one kernel process."""

from __future__ import annotations

import ast
import asyncio
import hmac
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import zmq
import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.connect import KernelConnectionInfo

from ..agent import install_expression
from ..agent.protocol import ANSWER, EVENT, REQUEST, VERSION
from ..concurrency import in_thread, is_set_within
from ..model import RefusedError

OTHER_VERSION = "It has the agent of another version of GPU Guard."

Message = dict[str, Any]

_GONE = "The kernel has gone."
_WATCHED_TYPES = frozenset({"status", "execute_input", "error", EVENT})
_IPYKERNEL_TOPICS = b"kernel."
#: With ZeroMQ's 100, a Run All can reach a kernel that has just started before the agent does.
_RECONNECT_MILLISECONDS = 10
_NUDGE_SECONDS, _MOST_NUDGES = 0.05, 40


class AgentLink:
    """Sockets to a kernel, over which the agent is installed, asked and listened to."""

    def __init__(self, connection: KernelConnectionInfo) -> None:
        context = zmq.asyncio.Context.shadow(zmq.asyncio.Context.instance().underlying)
        context.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_MILLISECONDS)
        # A client of our own has its own session id, and so steals nobody's replies.
        self._client = AsyncKernelClient(context=context)
        self._client.load_connection_info(connection)
        self._session = self._client.session
        self._sockets: list[zmq.asyncio.Socket] = []
        self._readers: list[asyncio.Task[None]] = []
        self._replies: dict[str, asyncio.Future[Message]] = {}
        self._control: zmq.asyncio.Socket | None = None
        self._shell: zmq.asyncio.Socket | None = None
        self._iopub: zmq.asyncio.Socket | None = None
        self._has_heard = asyncio.Event()
        self._is_closed = False

    def __enter__(self) -> AgentLink:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the sockets, and fail the requests under way."""
        self._is_closed = True
        for reader in self._readers:
            reader.cancel()
        for socket in self._sockets:
            socket.close(linger=0)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_result({"status": "error", "message": _GONE})

    def watch(self, on_message: Callable[[Message], None]) -> None:
        """Pass on what others' requests, and the agent, make the kernel broadcast."""
        self._iopub = self._open(self._client.connect_iopub())
        self._readers.append(asyncio.ensure_future(self._broadcasts(self._iopub, on_message)))

    async def install(self) -> int:
        """Install the agent when the kernel is next free, and return its protocol version."""
        expression = await in_thread(install_expression)  # It reads the agent's files.
        if self._is_closed:
            raise RefusedError("agent_error", _GONE)
        shell = self._connect_shell()
        content = {
            "code": "",
            "silent": True,
            "store_history": False,
            "stop_on_error": False,
            "allow_stdin": False,
            "user_expressions": {"agent": expression},
        }
        while True:
            reply = await self._request(shell, "execute_request", content)
            # A cell that fails aborts everything that is queued behind it.
            if reply["status"] != "aborted":
                break
            await asyncio.sleep(0.1)
        version = _installed_version(reply)
        self.ignore_output()
        await self._until_subscribed()
        return version

    async def install_this_version(self) -> None:
        """Install the agent, and raise ``RefusedError`` if one of another version is there."""
        if await self.install() != VERSION:
            raise RefusedError("no_agent", OTHER_VERSION)

    def ignore_output(self) -> None:
        """Have the socket drop all that cells print. Only ipykernel's topics allow that."""
        if self._iopub and not self._iopub.closed:
            self._iopub.subscribe(_IPYKERNEL_TOPICS)
            self._iopub.unsubscribe(b"")

    async def answers(self, *, within: float) -> bool:
        """Return whether the kernel answers a ``kernel_info_request`` in time."""
        request = asyncio.ensure_future(
            self._request(self._connect_shell(), "kernel_info_request", {})
        )
        answered, _ = await asyncio.wait([request], timeout=within)
        request.cancel()
        return bool(answered)

    async def ask(self, operation: str, *, within: float | None, **arguments: object) -> Message:
        """Return the agent's reply, or raise ``RefusedError`` if it refuses, fails or is silent."""
        if self._control is None:
            self._control = self._open(self._client.connect_control())
            self._readers.append(asyncio.ensure_future(self._collect_replies(self._control)))
        try:
            request = self._request(self._control, REQUEST, {"op": operation, **arguments})
            reply = await asyncio.wait_for(request, within)
        except asyncio.TimeoutError:
            raise RefusedError("no_answer", "The kernel did not answer in time.") from None
        if reply["status"] != "ok":
            raise RefusedError(reply.get("reason", "agent_error"), reply["message"])
        return reply

    async def _until_subscribed(self) -> None:
        """Wait for a first broadcast, since the agent's events would be lost until then."""
        for _ in range(_MOST_NUDGES if self._iopub else 0):
            if self._is_closed or await is_set_within(self._has_heard, _NUDGE_SECONDS):
                return
            with suppress(RefusedError):  # The kernel broadcasts its status for each request.
                await self.ask("gate", within=_NUDGE_SECONDS)

    def _connect_shell(self) -> zmq.asyncio.Socket:
        self._shell = self._open(self._client.connect_shell())
        self._readers.append(asyncio.ensure_future(self._collect_replies(self._shell)))
        return self._shell

    def _open(self, socket: Any) -> zmq.asyncio.Socket:
        self._sockets.append(socket)
        return socket  # type: ignore[no-any-return]

    def _message(self, kind: str, content: Message) -> Message:
        message: Message = self._session.msg(kind, content)
        return message

    async def _answer(self, question: Message) -> None:
        """Answer a question of the agent's.

        For ``wake``, the answer's arrival is all that matters.
        """
        if self._shell:
            known = question["event"] == "wake"
            answer = {"status": "ok"} if known else {"status": "refused", "reason": "unknown_op"}
            message = self._message(ANSWER, {"id": question["id"], **answer})
            await self._shell.send_multipart(self._session.serialize(message))

    async def _request(self, socket: zmq.asyncio.Socket, kind: str, content: Message) -> Message:
        if socket.closed:
            return {"status": "error", "message": _GONE}
        message = self._message(kind, content)
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._replies[message["msg_id"]] = reply
        try:
            await socket.send_multipart(self._session.serialize(message))
            return await reply
        finally:
            del self._replies[message["msg_id"]]

    async def _collect_replies(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            with suppress(ValueError):  # Unsigned or malformed.
                _, frames = self._session.feed_identities(await socket.recv_multipart())
                message = self._session.deserialize(frames)
                reply = self._replies.get(message["parent_header"].get("msg_id"))
                if reply and not reply.done():
                    reply.set_result(message["content"])

    async def _broadcasts(
        self, socket: zmq.asyncio.Socket, on_message: Callable[[Message], None]
    ) -> None:
        while True:
            with suppress(ValueError):
                _, frames = self._session.feed_identities(await socket.recv_multipart())
                self._has_heard.set()
                message = self._watched_message([bytes(frame) for frame in frames[:5]])
                if message and message["msg_type"] == EVENT and "id" in message["content"]:
                    await self._answer(message["content"])
                elif message:
                    on_message(message)
            # A socket with a backlog never yields by itself.
            await asyncio.sleep(0)

    def _watched_message(self, frames: list[bytes]) -> Message | None:
        """Decode a broadcast, if it is one that we follow.

        ``Session.deserialize`` parses dates, which would slow every cell down.
        """
        signature, header, parent_header, _, content = frames
        fields = json.loads(header)
        kind = fields.get("msg_type")
        # A result can be huge, so its header alone decides whether to decode it.
        if kind not in _WATCHED_TYPES:
            return None
        if not hmac.compare_digest(signature, self._session.sign(frames[1:])):
            return None
        parent = json.loads(parent_header)
        if parent.get("session") == self._session.session:
            return None
        decoded = json.loads(content.decode(errors="replace"))
        return {
            "msg_type": kind,
            "date": fields.get("date"),
            "parent_header": parent,
            "content": decoded,
        }


def connection_of(connection_file: str, pid: int) -> KernelConnectionInfo:
    """Read a kernel's connection file, or raise ``RefusedError``. It blocks.

    A kernel that was given no ports, or no file, writes them once it listens.
    """
    try:
        connection: KernelConnectionInfo = json.loads(
            Path(psutil.Process(pid).cwd(), connection_file).read_bytes()
        )
        if all(connection[name] for name in ("shell_port", "iopub_port", "control_port")):
            return connection
        trouble = "it has not finished starting"
    except (OSError, ValueError, KeyError, TypeError, psutil.Error) as error:
        trouble = str(error)
    raise RefusedError("unreachable", f"Cannot connect to the kernel: {trouble}")


def link_to(connection_file: str, pid: int) -> AgentLink:
    """Return a link to the kernel with that connection file. It blocks."""
    return AgentLink(connection_of(connection_file, pid))


def _installed_version(reply: Message) -> int:
    """Return the version from an install's reply, or refuse with what the kernel lacks."""
    result = reply.get("user_expressions", {}).get("agent", {})
    outcome = "ipykernel 6 or newer, on Python 3.8 or newer"
    with suppress(KeyError, ValueError, SyntaxError):
        outcome = ast.literal_eval(result["data"]["text/plain"])
    if isinstance(outcome, int):
        return outcome
    raise RefusedError("no_agent", f"Release, Drop and Park need {outcome}.")
