"""What a route is, and how a call to one is answered."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, get_type_hints
from urllib.parse import unquote

from msgspec import UNSET, Struct, UnsetType, field

from ...codec import to_json
from ...guard import Guard
from ...model import BadRequestError, GoneError, RefusedError, State
from . import API_ROOT
from .bodies import Body, read_body

if TYPE_CHECKING:
    from tornado.httputil import HTTPServerRequest

PATH_PARAMETER = re.compile(r"{(\w+)}")


class Call(Struct, frozen=True):
    """One request, whichever server received it."""

    guard: Guard
    user: str
    query: Mapping[str, Sequence[bytes]]


class Route(Struct, frozen=True, dict=True):
    """A method on a path. Its handler's name, docstring and types go into the OpenAPI document."""

    method: str
    path: str
    #: It takes the call, then the path's parameters, then its `body` if it has one.
    handler: Callable[..., Awaitable[object]]
    #: The statuses that it may answer with besides 200 and 403.
    statuses: tuple[int, ...] = ()
    #: The description of each query parameter.
    query: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def body_type(self) -> type[Body] | None:
        return get_type_hints(self.handler).get("body")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches its path as it is in a URL, with a group for each parameter."""
        return re.compile(PATH_PARAMETER.sub("([^/]+)", self.path))


class Error(Struct):
    """Why a request was not carried out."""

    message: str
    #: For scripts, such as `busy`, `needs_force`, `in_progress` or `no_room`.
    reason: str | UnsetType | None = UNSET


async def answer(
    routes: Iterable[Route], guard: Guard, request: HTTPServerRequest, user: str
) -> tuple[int, str | bytes]:
    """Return the status and the JSON with which to answer a request."""
    path = request.path.partition(f"{API_ROOT}/")[2]
    by_method = {
        route.method.upper(): (route, [unquote(group) for group in match.groups()])
        for route in routes
        if (match := route.pattern.fullmatch(path))
    }
    if not by_method:
        return 404, to_json(Error("There is no such route."))
    if request.method not in by_method:
        return 405, to_json(Error(f"This route takes {' and '.join(by_method)}."))
    call = Call(guard, user, request.arguments)
    try:
        value = await _handle(*by_method[request.method], call, path, request.body)
    except BadRequestError as error:
        return 400, to_json(Error(str(error), "bad_request"))
    except GoneError as error:
        return 404, to_json(Error(str(error), "gone"))
    except RefusedError as error:
        return 409, to_json(Error(error.message, error.reason))
    return 200, guard.encoder.encode(value) if isinstance(value, State) else to_json(value)


async def _handle(
    route: Route, parameters: Sequence[str], call: Call, path: str, content: bytes
) -> object:
    other_guards = call.guard.other_guards
    if parameters and await other_guards.have(parameters[0]):  # It is another guard's kernel.
        return await other_guards.forward(parameters[0], route.method, path, content)
    if route.body_type:
        return await route.handler(call, *parameters, read_body(content, route.body_type))
    return await route.handler(call, *parameters)
