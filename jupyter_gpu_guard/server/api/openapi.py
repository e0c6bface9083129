"""Derives the OpenAPI document from the routes and their types. A server never imports this.

The document is checked in, because users read it and the page is built from it without Python.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args, get_type_hints

import msgspec

from . import API_ROOT
from .bodies import Body
from .hub_routes import hub_routes
from .routes import ROUTES
from .routing import PATH_PARAMETER, Error, Route

DOCUMENT_PATH = Path(__file__).parents[1] / "openapi.json"

Schema = dict[str, Any]

_INTRODUCTION = """\
Who holds the GPU, and how to get the memory back.

This contract only grows: clients must tolerate new fields and new enum values. Sizes are bytes, \
and `null` when unknown. Times are ISO 8601 in UTC. Every route is authenticated, and authorized \
on the resource `gpu_guard`. No `GET` counts as activity for idle culling."""
_STATUSES = {
    304: "Unchanged since the `ETag` in `If-None-Match`.",
    400: "The body or the action is not valid, or the body is over 1 MiB.",
    403: "Not authenticated, or not authorized.",
    404: "No such holder, kernel or request.",
    409: "Refused, and nothing was changed unless the message says so.",
}
#: Jupyter itself may answer 404, with a page.
_STATUSES_WITH_AN_ERROR = (400, 403, 409)
_REFERENCE = "#/components/schemas/{name}"
_COMMENTED_FIELD = re.compile(r"((?:^ +#: .*\n)+) +(\w+):", re.MULTILINE)


def write_document() -> None:
    DOCUMENT_PATH.write_text(json.dumps(document(), indent=2) + "\n")


def document() -> Schema:
    """Return the OpenAPI document of all routes."""
    routes = (*ROUTES, *hub_routes(None))
    paths: Schema = {}
    for route in routes:
        paths.setdefault(f"/{route.path}", {})[route.method] = _operation(route)
    answers = [get_type_hints(route.handler)["return"] for route in routes]
    bodies = [route.body_type for route in routes]
    token = {"type": "apiKey", "in": "header", "name": "Authorization"}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "jupyter-gpu-guard",
            "version": "1",
            "license": {"name": "BSD-3-Clause", "identifier": "BSD-3-Clause"},
            "description": _INTRODUCTION,
        },
        "servers": [{"url": f"/{API_ROOT}", "description": "Under the server's `base_url`."}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": token | {"description": "`token <Jupyter token>`"}},
            "schemas": _components([*answers, *bodies, Error]),
        },
    }


def _operation(route: Route) -> Schema:
    types = get_type_hints(route.handler)
    summary, _, description = inspect.cleandoc(route.handler.__doc__ or "").partition("\n\n")
    operation: Schema = {"operationId": _camel_case(route.handler.__name__), "summary": summary}
    if description:
        operation["description"] = description
    operation["parameters"] = [
        {"name": name, "in": "path", "required": True, "schema": _schema(types[name])}
        for name in PATH_PARAMETER.findall(route.path)
    ] + [
        {"name": name, "in": "query", "description": text, "schema": _schema(str)}
        for name, text in route.query.items()
    ]
    if route.body_type:
        is_required = any(field.required for field in msgspec.structs.fields(route.body_type))
        operation["requestBody"] = {"required": is_required, **_content(route.body_type)}
    responses = operation["responses"] = {"200": {"description": "OK", **_content(types["return"])}}
    for status in sorted((403, *route.statuses)):
        content = _content(Error) if status in _STATUSES_WITH_AN_ERROR else {}
        responses[str(status)] = {"description": _STATUSES[status], **content}
    return operation


def _camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))


def _content(kind: Any) -> Schema:
    # msgspec takes no union of classes, since it could not tell which of them to decode.
    options = [_schema(option) for option in get_args(kind)]
    schema = {"anyOf": options} if options else _schema(kind)
    return {"content": {"application/json": {"schema": schema}}}


def _schema(kind: Any) -> Schema:
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    return schema


def _components(types: Iterable[Any]) -> dict[str, Schema]:
    """Return the schema of each class in these types, by its name."""
    classes = _classes_in(types)
    _, components = msgspec.json.schema_components(classes, ref_template=_REFERENCE)
    for kind in classes:
        component = components[kind.__name__]
        fields = component["properties"]
        for comment, name in _COMMENTED_FIELD.findall(inspect.getsource(kind)):
            fields[name]["description"] = " ".join(comment.replace("#:", "").split())
        # A field that has a default may be left out of a request, but every answer has it.
        with_default = [name for name, field in fields.items() if "default" in field]
        if not issubclass(kind, Body):
            component["required"] += with_default
        for name in with_default:
            del fields[name]["default"]
    return dict(sorted(components.items()))


def _classes_in(types: Iterable[Any]) -> list[type]:
    """Return the dataclasses and Structs that these types are made of, at any depth."""
    classes: list[type] = []
    pending = list(types)
    while pending:
        kind = pending.pop()
        pending += get_args(kind)
        has_fields = dataclasses.is_dataclass(kind) or isinstance(kind, type(msgspec.Struct))
        if has_fields and isinstance(kind, type) and kind not in classes:
            classes.append(kind)
            pending += get_type_hints(kind).values()
    return classes
