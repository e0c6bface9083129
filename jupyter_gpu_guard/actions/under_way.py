"""The action that each holder is in, and how far it has come."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..attribution.snapshot import Snapshot
from ..model import Action, Holder, State

_FIRST_STEPS = {
    "release": "Releasing",
    "unload": "Unloading",
    "drop": "Dropping",
    "park": "Preparing to park",
    "resume": "Copying back to the GPU",
    "restart": "Restarting",
    "shutdown": "Shutting down",
    "end": "Ending",
    "ask": "Asking",
}


class UnderWay:
    """Tracks the actions in progress, so that the state can show them."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._steps: dict[str, tuple[Action, str]] = {}

    def report(self, holder_id: str, action: Action, step: str | None = None) -> None:
        """Note that an action has begun, or has reached a later ``step``."""
        self._steps[holder_id] = action, step or _FIRST_STEPS[action]
        self._changed()

    def finish(self, holder_id: str) -> None:
        self._steps.pop(holder_id, None)
        self._changed()

    def view(self, snapshot: Snapshot) -> State:
        """Return the state with each holder's action and progress filled in."""
        state = snapshot.state
        return (
            replace(state, holders=tuple(map(self._with_progress, state.holders)))
            if self._steps
            else state
        )

    def _with_progress(self, holder: Holder) -> Holder:
        action, step = self._steps.get(holder.id, (None, None))
        return replace(holder, under_way=action, progress=step) if action else holder
