"""Notices the moment that a kernel imports a GPU framework."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Callable

MODULES = {
    "pytorch": "torch",
    "tensorflow": "tensorflow",
    "jax": "jax",
    "cupy": "cupy",
    "numba": "numba.cuda",
    "paddle": "paddle",
    "rapids": "rmm",
    "pycuda": "pycuda",
    "onnxruntime": "onnxruntime",
    "llama.cpp": "llama_cpp",
}


def imported_frameworks() -> list[str]:
    return [framework for framework, name in MODULES.items() if is_imported(name)]


def is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    # Touching the placeholder that importlib's LazyLoader leaves would import the framework.
    return module is not None and type(module).__name__ != "_LazyModule"


class ImportWatcher:
    """A finder that finds nothing, and so appears in no traceback.

    It looks at what is already being imported, not at what is asked for: libraries probe for
    frameworks that they never load, while a framework that loads always imports its own parts.
    """

    def __init__(self, on_import: Callable[[str], None], on_any: Callable[[], None]) -> None:
        self._on_any = on_any
        self._on_import = on_import
        self._seen = set(imported_frameworks())
        self._pid = os.getpid()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if os.getpid() != self._pid:
            return
        # Whatever goes wrong here must not fail the user's import.
        with suppress(Exception):
            for framework in imported_frameworks():
                if framework not in self._seen:
                    self._seen.add(framework)
                    self._on_import(framework)
            self._on_any()
