"""Passes requests on to the API, behind a Jupyter server's authentication and authorization."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

if TYPE_CHECKING:
    from .extension import Extension


class GuardHandler(APIHandler):
    """Handles every path of the API."""

    auth_resource = "gpu_guard"

    def initialize(self, load: Callable[[], Extension | None]) -> None:
        self._load = load

    @web.authenticated
    @authorized("read")  # type: ignore[untyped-decorator]
    async def get(self) -> None:
        self._track_activity = False  # It must not keep an idle server alive.
        await self._answer()

    @web.authenticated
    @authorized("write")  # type: ignore[untyped-decorator]
    async def post(self) -> None:
        await self._answer()

    patch = delete = post

    async def _answer(self) -> None:
        if (extension := self._load()) is None:
            raise web.HTTPError(404, "GPU Guard could not be loaded. The server's log says why.")
        status, body = await extension.answer(self.request, self.current_user.username)
        self.set_status(status)
        self.finish(body)
