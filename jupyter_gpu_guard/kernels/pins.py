"""Keeps each kernel's pin in step with the stored one, and fails closed if that is unknown."""

from __future__ import annotations

import logging
from dataclasses import replace

from ..attribution.snapshot import Snapshot
from ..model import Holder, State
from ..preferences import Preferences
from .kernel import Kernel
from .registry import KernelRegistry

_MEANWHILE = "Until then every notebook counts as pinned."


class Pins:
    """Says which kernels are pinned, from their own choices and the preferences file."""

    def __init__(
        self, registry: KernelRegistry, preferences: Preferences, log: logging.Logger
    ) -> None:
        self._registry = registry
        self._preferences = preferences
        self._log = log
        self._logged: str | None = None

    def is_pinned(self, kernel: Kernel) -> bool:
        """Return whether it is pinned, also by another server or in a file that was repaired."""
        if kernel.choices.pinned or kernel.notebook is None:
            return kernel.choices.pinned
        is_stored = self._preferences.of_notebook(kernel.notebook).pinned
        return is_stored or self._preferences.problem is not None

    def view(self, snapshot: Snapshot) -> State:
        """Mark the holders that are pinned in the file, or that may be."""
        state, problem = snapshot.state, self._preferences.problem
        if problem and problem != self._logged:
            self._log.warning("GPU Guard: %s %s", problem, _MEANWHILE)
        self._logged = problem
        kernels = self._registry.kernels.values()
        unmarked = {k.holder_id for k in kernels if not k.choices.pinned and self.is_pinned(k)}

        def mark(holder: Holder) -> Holder:
            if holder.kernel is None or holder.id not in unmarked:
                return holder
            notes = [holder.note, problem and f"{problem} {_MEANWHILE}"]
            note = " ".join(filter(None, notes)) or None
            return replace(holder, note=note, kernel=replace(holder.kernel, pinned=True))

        return replace(state, holders=tuple(map(mark, state.holders))) if unmarked else state
