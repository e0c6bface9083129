"""The model's values as JSON and back, for the API and for files."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from .model import Holder, State

T = TypeVar("T")

_field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)
_ACCEPTED: dict[type, Any] = {str: str, bool: bool, int: int, float: (int, float)}


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(
        value, default=_plain, separators=None if indent else (",", ":"), indent=indent
    )


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))  # Python 3.10 does not know the Z.


def _plain(value: Any) -> object:
    return value.isoformat() if isinstance(value, datetime) else vars(value)


class StateEncoder:
    """``to_json``, without encoding again the holders that have not changed."""

    def __init__(self) -> None:
        self._state: State | None = None
        self._body = b""
        self._holders: dict[str, tuple[Holder, str]] = {}

    def encode(self, state: State) -> bytes:
        if state is not self._state:
            known, self._holders = self._holders, {}
            for holder in state.holders:
                entry = known.get(holder.id)
                unchanged = entry and entry[0] is holder
                self._holders[holder.id] = (
                    entry if entry and unchanged else (holder, to_json(holder))
                )
            rest = to_json(
                {name: value for name, value in vars(state).items() if name != "holders"}
            )
            holders = ",".join(text for _, text in self._holders.values())
            self._state, self._body = state, f'{rest[:-1]},"holders":[{holders}]}}'.encode()
        return self._body


def decode(kind: type[T], fields: Any) -> T:
    """Fields that a later release has added are left out. A wrong shape raises ``TypeError``."""
    types, fields = _field_types(kind), _expect(dict, fields)
    return kind(**{name: _value(types[name], fields[name]) for name in types.keys() & fields})


def _value(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _value(arguments[0], value)
    if origin is tuple:
        return tuple(_value(arguments[0], item) for item in _expect(list, value))
    if origin is dict:
        return {key: _value(arguments[1], item) for key, item in _expect(dict, value).items()}
    if kind is datetime:
        return parse_time(_expect(str, value))
    if isinstance(kind, type) and is_dataclass(kind):
        return decode(kind, value)
    return _expect(_ACCEPTED.get(kind, object), value)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is not of the type {kind}")
    return value
