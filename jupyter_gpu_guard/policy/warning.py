"""Whether a kernel that has just started is heading for a collision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from ..diagnosis.remedies import describe_holder, remedies_for_room, rivals_on
from ..model import Finding, Gpu, State
from ..units import NOTICEABLE_BYTES, format_bytes
from ..visible_devices import VISIBLE, visible_gpus

_MOST_HOLDERS = 3


@dataclass(frozen=True)
class Thresholds:
    least_bytes: int
    least_fraction: float

    def wanted_on(self, gpu: Gpu) -> int:
        """A GPU with less than this free is short."""
        return max(self.least_bytes, round(self.least_fraction * (gpu.total_bytes or 0)))

    def is_short(self, gpu: Gpu) -> bool:
        return gpu.free_bytes is not None and gpu.free_bytes < self.wanted_on(gpu)


def default_gpu(state: State, environment: Mapping[str, str]) -> Gpu | None:
    """The GPU that would be ``cuda:0``."""
    visible = visible_gpus(state.gpus, environment)
    if visible is None and VISIBLE not in environment:
        # CUDA puts the fastest first, which is nearly always the newest.
        return max(
            state.gpus, key=lambda gpu: (float(gpu.compute_capability or 0), gpu.total_bytes or 0)
        )
    return visible[0] if visible else None


def start_warning(
    state: State,
    gpu: Gpu,
    holder_id: str,
    *,
    thresholds: Thresholds,
    last_peak_bytes: int | None,
    allowed_gpus: tuple[Gpu, ...],
    now: datetime,
) -> Finding | None:
    if gpu.free_bytes is None or gpu.total_bytes is None:
        return None
    own = holder.bytes_on(gpu.uuid) if (holder := state.holder(holder_id)) else 0
    rivals = rivals_on(state, gpu, holder_id)
    available, taken = gpu.free_bytes + own, (gpu.used_bytes or 0) - own
    # A peak from a bigger card is nobody's fault here.
    peak = last_peak_bytes if (last_peak_bytes or 0) <= available + taken else None
    needed = max(thresholds.wanted_on(gpu), peak or 0)

    room = f"{format_bytes(available)} {'left for this kernel' if own else 'free'}"
    if gpu.exclusive and any(rival.kind != "desktop" for rival in rivals):
        summary = f"GPU {gpu.index} takes one process at a time, and is taken."
    elif available >= needed or taken < NOTICEABLE_BYTES:
        return None
    elif peak and available < peak:
        last_time = f"This notebook needed {format_bytes(peak)} last time"
        summary = f"{last_time}, and GPU {gpu.index} has {room}."
    else:
        summary = f"GPU {gpu.index} has only {room}."

    blamed = [r for r in rivals if r.bytes is None or 10 * r.bytes_on(gpu.uuid) >= taken] or rivals
    blamed = blamed[:_MOST_HOLDERS]
    evidence = [f"{describe_holder(rival, gpu, now)}." for rival in blamed]
    if gpu.note:
        unseen = f"{format_bytes(gpu.unattributed_bytes)} is unattributed. {gpu.note}"
        largest = blamed[0].bytes_on(gpu.uuid) if blamed else 0
        evidence.insert(0 if (gpu.unattributed_bytes or 0) > largest else len(evidence), unseen)
    return Finding(
        "contention",
        " ".join((summary, *evidence[:1])),
        holders=tuple(rival.id for rival in blamed),
        evidence=tuple(evidence),
        remedies=remedies_for_room(state, gpu, needed - own, holder_id, allowed_gpus),
        observed_at=now,
    )
