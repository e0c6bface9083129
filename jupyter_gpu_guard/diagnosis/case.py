"""One failure, with all that is known about it."""

from __future__ import annotations

from dataclasses import dataclass

from ..model import Gpu
from .facts import Facts
from .figures import Figures
from .pressure import Pressure, failed_gpu
from .signatures import Match

_AMPERE = 8.0


@dataclass(frozen=True)
class Case:
    """All that a judge or a rule of advice goes by."""

    match: Match
    facts: Facts
    figures: Figures
    pressure: Pressure | None
    #: The line of the cell that failed, where a traceback gives it.
    failing_line: int | None

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that failed, if it is on this machine."""
        return self.pressure.gpu if self.pressure else failed_gpu(self.facts, self.figures)

    @property
    def capability(self) -> float | None:
        """The compute capability of that GPU."""
        gpu = self.gpu
        return float(gpu.compute_capability) if gpu and gpu.compute_capability else None

    @property
    def is_before_ampere(self) -> bool:
        """Whether that GPU is known to be older than Ampere, and so to lack bfloat16."""
        return self.capability is not None and self.capability < _AMPERE

    @property
    def has_room(self) -> bool:
        """Whether the GPU is known not to have been full."""
        return self.pressure is not None and not self.pressure.full
