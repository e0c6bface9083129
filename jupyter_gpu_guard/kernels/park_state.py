"""Whether a kernel is parked. Its holder, its need and its record are all derived from this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["running", "parking", "parked", "resuming", "lost"]

_MOVES: dict[Phase, tuple[Phase, ...]] = {
    "running": ("parking",),
    "parking": ("parked", "running", "lost"),
    "parked": ("resuming",),
    "resuming": ("running", "parked", "lost"),
    "lost": (),
}


@dataclass(frozen=True)
class ParkState:
    phase: Phase = "running"
    #: The free bytes that it needs to come back, by GPU UUID.
    needs: Mapping[str, int] = field(default_factory=dict)
    #: What went wrong in the move that ended here, other than a lack of room.
    trouble: str | None = None

    @property
    def is_away(self) -> bool:
        return self.phase in ("parked", "resuming", "lost")

    def then(self, following: ParkState) -> ParkState:
        if following.phase not in _MOVES[self.phase]:
            raise RuntimeError(f"A kernel that is {self.phase} cannot be {following.phase} next.")
        return following
