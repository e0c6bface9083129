"""Runs a guard, and answers its API where only its owner can reach it."""

from __future__ import annotations

import getpass
import hmac
import logging
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tornado import netutil, web
from tornado.httpserver import HTTPServer

from ... import storage
from ...attribution.owners import Root
from ...concurrency import in_thread
from ...guard import Guard
from ...identity import identity_of
from ...kernels.source import KernelSource, Listing
from ...model import RefusedError
from ...servers import Server
from ...settings import GpuGuardSettings
from ..api import API_ROOT
from ..api.routes import ROUTES
from ..api.routing import answer

LOG = logging.getLogger("gpu-guard")


class NoKernels:
    """The ``KernelSource`` of a guard that starts no kernel itself."""

    def notebook_at(self, api_path: str) -> Path:
        return Path(api_path)

    async def listings(self) -> Sequence[Listing]:
        return ()

    def terminals(self) -> Sequence[Root]:
        return ()

    async def restart(self, kernel_id: str) -> None:
        raise RefusedError("unsupported", "Only a Jupyter server can restart a kernel.")

    async def shut_down(self, kernel_id: str) -> None:
        raise RefusedError("unsupported", "Only a Jupyter server can shut this kernel down.")

    def note_activity(self, kernel_id: str | None) -> None:
        """Do nothing, since there is no idle culler to tell."""


class _Handler(web.RequestHandler):
    async def get(self) -> None:
        given = self.request.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(given, f"token {self.settings['token']}".encode()):
            raise web.HTTPError(403)
        status, body = await answer(ROUTES, self.settings["guard"], self.request, getpass.getuser())
        self.set_status(status)
        self.set_header("Content-Type", "application/json")
        self.finish(body)

    post = patch = delete = get


@asynccontextmanager
async def headless_guard(
    source: KernelSource, settings: GpuGuardSettings
) -> AsyncIterator[tuple[Guard, Server]]:
    """Run a guard for the length of the block, and yield it with its API's address.

    A file in the runtime directory lets the user's commands and other guards find it.
    """
    async with AsyncExitStack() as stack:
        guard = Guard(source, settings, LOG, lambda name, data: None)
        stack.callback(guard.close)
        stack.push_async_callback(guard.outside.leave)

        token = secrets.token_hex(24)
        if sys.platform == "win32":
            (listener,), path = netutil.bind_sockets(0, "127.0.0.1", socket.AF_INET), ""
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        else:
            # Not in the runtime directory, whose path may be too long for a socket.
            directory = stack.enter_context(TemporaryDirectory(prefix="gpu-guard-"))
            path, url = f"{directory}/api", "http://localhost/"
            listener = netutil.bind_unix_socket(path, mode=0o600)
        rules = [(f"/{API_ROOT}/.*", _Handler)]
        quiet = {"log_function": lambda handler: None}
        http = HTTPServer(web.Application(rules, guard=guard, token=token, **quiet))  # type: ignore[arg-type]
        http.add_socket(listener)
        stack.callback(http.stop)

        server = Server(url, "/", token, path, os.getpid())
        file = storage.runtime_directory() / f"headless-{server.pid}.json"
        fields = vars(server) | {"identity": identity_of(server.pid)}
        await in_thread(partial(storage.save, file, fields))
        stack.callback(file.unlink, missing_ok=True)
        guard.start()
        yield guard, server
