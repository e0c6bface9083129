"""What every route has in common."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..codec import to_json
from ..guard import Guard
from ..model import GoneError, RefusedError
from .bodies import BadRequestError, read_body

API_ROOT = "gpu-guard/api/v1"

Method = Callable[..., Awaitable[None]]


class GuardHandler(APIHandler):
    auth_resource = "gpu_guard"

    @property
    def guard(self) -> Guard:
        guard: Guard = self.settings["gpu_guard"]
        return guard

    def body(self, schema: str) -> dict[str, Any]:
        return read_body(self.request.body, schema)

    def reply(self, value: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(to_json(value))


def reads(method: Method) -> Method:
    """Marks a route that changes nothing, and so must not keep an idle server alive."""

    @functools.wraps(method)
    async def untracked(self: GuardHandler, *args: str) -> None:
        self._track_activity = False
        await method(self, *args)

    return _route(untracked, "read")


def writes(method: Method) -> Method:
    return _route(method, "write")


def _route(method: Method, permission: str) -> Method:
    @functools.wraps(method)
    async def answering(self: GuardHandler, *args: str) -> None:
        try:
            await method(self, *args)
        except BadRequestError as error:
            self.reply({"reason": "bad_request", "message": str(error)}, 400)
        except GoneError as error:
            self.reply({"reason": "gone", "message": str(error)}, 404)
        except RefusedError as error:
            self.reply({"reason": error.reason, "message": error.message}, 409)

    checked: Any = authorized(permission)
    return web.authenticated(checked(answering))  # type: ignore[return-value]
