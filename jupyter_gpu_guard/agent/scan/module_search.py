"""Finds the attributes of modules that keep GPU memory.

A walk through every library would take seconds. This keeps no places, and goes only as far from
each attribute as fits in one step.
"""

from __future__ import annotations

import gc
from itertools import islice
from types import FunctionType
from typing import Any, Collection

from ..introspection import referents
from .kinds import Kinds
from .walk import LRU_CACHE

_MOST_OBJECTS = 3000
_MOST_WRAPPERS = 3


class ModuleSearch:
    """A quick, shallow search from one attribute at a time."""

    def __init__(self, kinds: Kinds, boundary: Collection[int], targets: Collection[int]) -> None:
        """``targets`` are the identities that are known to lead to GPU memory."""
        self._kinds = kinds
        self._targets = targets
        self._seen = set(boundary)

    def candidates(self, namespace: dict[str, Any]) -> list[str]:
        """Return the names in a module's namespace that are worth a search."""
        return [
            key
            for key, value in namespace.copy().items()
            if id(value) not in self._seen and self._kinds.may_matter(value)
            if type(value) is not FunctionType or _caches_behind(value)
            if type(key) is str and key[:2] != "__"
        ]

    def finds_memory(self, root: object) -> bool:
        """Return whether GPU memory is within a few thousand objects of ``root``."""
        nearby, seen, kinds = [root], self._seen, self._kinds
        for value in islice(nearby, _MOST_OBJECTS):
            if (identity := id(value)) in self._targets:
                return True
            if identity in seen:
                continue
            # Most of a library is functions, of whose closures only caches are worth the time.
            if type(value) is FunctionType:
                if value.__closure__:
                    nearby += _caches_behind(value)
                continue
            kind = kinds.of(value)
            if kind.is_code or (kind.is_class and value is not root):
                continue
            if kind.reader and kind.buffers(value):
                return True
            seen.add(identity)
            if len(nearby) < _MOST_OBJECTS:
                nearby += filter(kinds.may_matter, referents(value, 0, _MOST_OBJECTS))
        return False


def _caches_behind(function: FunctionType, wrappers: int = _MOST_WRAPPERS) -> list[object]:
    """Return each ``lru_cache`` that a wrapper calls, as transformers' cached methods do."""
    caches: list[object] = []
    for value in gc.get_referents(*function.__closure__) if function.__closure__ else ():
        if type(value) is LRU_CACHE:
            caches.append(value)
        elif type(value) is FunctionType and wrappers > 1:
            caches += _caches_behind(value, wrappers - 1)
    return caches
