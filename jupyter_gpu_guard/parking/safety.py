"""When parking and resuming are safe. Nothing here touches the machine."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from ..diagnosis.remedies import describe_holder, remedies_for_room, rivals_on
from ..model import Finding, Gpu, Holder, State, Usage
from ..units import GIB, MIB, format_bytes

OLDEST_DRIVER = 580
MARGIN_BYTES = 512 * MIB
LEAST_MARGIN_BYTES = 64 * MIB
HOST_RESERVE_BYTES = GIB
# Memory that is being taken now is assumed to go on being taken for this many intervals.
_TREND_INTERVALS = 10


def driver_can_park(state: State) -> bool:
    return (state.driver_major or 0) >= OLDEST_DRIVER


def why_unsafe(state: State, holder: Holder, *, linux: bool) -> str | None:
    """What is known, from the outside, to make parking this kernel fail or lose it."""
    gpus = [gpu for gpu in state.gpus if holder.is_on(gpu.uuid)]
    if not linux:
        return "Parking needs Linux, and is not known to work under WSL2."
    if not driver_can_park(state):
        return f"Parking needs NVIDIA driver {OLDEST_DRIVER} or newer, not {state.driver_version}."
    if any(gpu.mig for gpu in gpus):
        return "The driver cannot park a process on a MIG slice."
    if any(gpu.mps for gpu in gpus):
        return "The driver cannot park a process that shares its GPU through MPS."
    if any(gpu.unified for gpu in gpus):
        return "This GPU's memory is the host's RAM already, so parking would free nothing."
    if len(holder.pids) > 1:
        return "Several of its processes use the GPU, and they cannot be parked together."
    if holder.jobs:
        return "A child process holds the memory, not the kernel itself."
    if holder.memory and holder.memory.managed:
        return "It has managed memory, which the driver cannot park."
    if not holder.usage or any(usage.basis != "driver" for usage in holder.usage):
        return "The driver does not say how much it holds, so the room to resume it is unknown."
    return None


def resume_needs(state: State, holder: Holder) -> tuple[Usage, ...] | None:
    """Its usage plus a margin on each GPU, or ``None`` if that much could never be free."""
    needs = []
    for gpu in state.gpus:
        if held := holder.bytes_on(gpu.uuid):
            movable = (h for h in rivals_on(state, gpu, holder.id) if h.kind != "desktop")
            spare = (gpu.free_bytes or 0) + sum(rival.bytes_on(gpu.uuid) for rival in movable)
            # A full margin would leave a kernel that fills the card parked for ever.
            margin = min(MARGIN_BYTES, spare // 2)
            if margin < LEAST_MARGIN_BYTES:
                return None
            needs.append(Usage(gpu.uuid, held + margin))
    return tuple(needs)


def lack_of_room(
    state: State, needs: Sequence[Usage], holder_id: str, now: datetime
) -> Finding | None:
    """Why the kernel cannot resume in this state, or ``None`` if it can."""
    for need in needs:
        gpu = state.gpu(need.gpu)
        if state.status != "ok" or gpu is None or gpu.problem or gpu.free_bytes is None:
            summary = "It cannot resume while its GPU cannot be read."
            return Finding("driver_broken", summary, observed_at=now)
        rivals = [rival for rival in rivals_on(state, gpu, holder_id) if rival.kind != "desktop"]
        if gpu.free_bytes < (need.bytes or 0) or (gpu.exclusive and rivals):
            return _contention(state, gpu, need, holder_id, rivals, now)
    return None


def _contention(
    state: State, gpu: Gpu, need: Usage, holder_id: str, rivals: Sequence[Holder], now: datetime
) -> Finding:
    if gpu.exclusive and rivals:
        summary = f"It needs GPU {gpu.index} to itself to resume."
    else:
        needed, free = format_bytes(need.bytes), format_bytes(gpu.free_bytes)
        summary = f"It needs {needed} on GPU {gpu.index} to resume, and {free} is free."
    evidence = tuple(f"{describe_holder(rival, gpu, now)}." for rival in rivals[:3])
    remedies = remedies_for_room(state, gpu, need.bytes, holder_id)
    return Finding(
        "contention",
        " ".join((summary, *evidence[:1])),
        holders=tuple(rival.id for rival in rivals[:3]),
        evidence=evidence,
        remedies=tuple(remedy for remedy in remedies if remedy.kind != "wait"),
        observed_at=now,
    )


def is_steady(earlier: State, later: State, needs: Sequence[Usage]) -> bool:
    """Whether the room would last at the rate at which it shrank between two readings."""
    for need in needs:
        before, after = (
            getattr(s.gpu(need.gpu), "free_bytes", None) or 0 for s in (earlier, later)
        )
        if after - _TREND_INTERVALS * max(before - after, 0) < (need.bytes or 0):
            return False
    return True
