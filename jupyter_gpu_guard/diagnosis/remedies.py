"""Ways to get room on a GPU, and the words for who has taken it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from ..model import Gpu, Holder, Remedy, State
from ..units import GIB, MIB, format_bytes, format_duration

#: With less than this free, a context and the handles of cuDNN and cuBLAS may not fit.
HEADROOM_BYTES = GIB

_SMALLEST_GAIN_BYTES = 256 * MIB
_MOST_HOLDERS = 3
_WORTH_SAYING = timedelta(minutes=1)
_GENTLEST_FIRST = ("release", "park", "use_gpu", "wait", "ask", "end", "grow_on_demand", "restart")


def describe_holder(holder: Holder, gpu: Gpu, now: datetime) -> str:
    """As in "finetune.ipynb holds 17.2 of 24 GiB and has been idle for 3 h", with no stop."""
    held = holder.bytes_on(gpu.uuid)
    if not held:
        amount = f"an unknown amount of GPU {gpu.index}"
    elif gpu.total_bytes:
        total = format_bytes(gpu.total_bytes)
        amount = f"{format_bytes(held).removesuffix(total[-4:])} of {total}"
    else:
        amount = format_bytes(held)
    origin = f", left over from {holder.origin}," if holder.origin else ""
    return f"{holder.label}{origin} holds {amount}{_activity(holder, now)}"


def _activity(holder: Holder, now: datetime) -> str:
    # Without a server, idleness is only as old as our first look.
    if holder.state == "idle" and holder.idle_since and now - holder.idle_since >= _WORTH_SAYING:
        return (
            f" and has been idle for {format_duration((now - holder.idle_since).total_seconds())}"
        )
    return f" and is {holder.state}" if holder.state in ("idle", "busy") else ""


def rivals_on(state: State, gpu: Gpu, exclude_holder_id: str | None) -> list[Holder]:
    """The other holders on a GPU, biggest first."""
    rivals = (h for h in state.holders if h.id != exclude_holder_id and h.is_on(gpu.uuid))
    return sorted(rivals, key=lambda holder: -holder.bytes_on(gpu.uuid))


def remedies_for_room(
    state: State,
    gpu: Gpu,
    needed_bytes: int | None,
    exclude_holder_id: str | None,
    allowed_gpus: Iterable[Gpu] = (),
) -> tuple[Remedy, ...]:
    """What would leave ``needed_bytes`` free for one holder, gentlest first."""
    needed = needed_bytes or HEADROOM_BYTES
    rivals = rivals_on(state, gpu, exclude_holder_id)[:_MOST_HOLDERS]
    shortfall = max(needed - (gpu.free_bytes or 0), _SMALLEST_GAIN_BYTES)
    # Where no holder covers the shortfall alone, each sizeable one is a step towards it.
    worthwhile = min(shortfall, rivals[0].bytes_on(gpu.uuid) // 2) if rivals else 0
    rivals = [rival for rival in rivals if rival.bytes_on(gpu.uuid) >= worthwhile]

    remedies = [remedy for rival in rivals for remedy in _against(rival, gpu, worthwhile)]
    remedies += move_remedies(gpu, needed, exclude_holder_id, allowed_gpus, state)
    if not remedies or any(rival.state != "idle" for rival in rivals):
        label = f"Wait until {format_bytes(needed)} is free"
        remedies.append(Remedy("wait", label, exclude_holder_id, gpu.uuid, needed_bytes=needed))
    return tuple(sorted(remedies, key=lambda remedy: _GENTLEST_FIRST.index(remedy.kind)))


def _against(rival: Holder, gpu: Gpu, worthwhile: int) -> Iterator[Remedy]:
    if "ask" in rival.actions:
        yield Remedy("ask", f"Ask {rival.user or rival.label} to free it", rival.id, gpu.uuid)
    if rival.state != "idle":
        return
    # Another program's kernel cannot say what it would give back, and trying costs nothing.
    releasable = rival.memory.releasable_on(gpu.uuid) if rival.memory else None
    enough = rival.kind == "process" or (releasable and releasable >= worthwhile)
    # A released kernel keeps its context, which is all it takes to block an exclusive GPU.
    if "release" in rival.actions and enough and not gpu.exclusive:
        yield Remedy("release", f"Release {rival.label}", rival.id)
    if "park" in rival.actions:
        yield Remedy("park", f"Park {rival.label}", rival.id)
    if rival.kind == "kernel":
        yield from end_children(rival, gpu, worthwhile)
    elif "end" in rival.actions:
        yield Remedy("end", f"End {rival.label}", rival.id)
    if "restart" in rival.actions:
        if rival.memory and rival.memory.preallocated and can_grow_on_demand(rival):
            label = f"Restart {rival.label} to grow on demand"
            yield Remedy("grow_on_demand", label, rival.id)
        yield Remedy("restart", f"Restart {rival.label}", rival.id)


def end_children(holder: Holder, gpu: Gpu, worthwhile: int) -> Iterator[Remedy]:
    children = holder.jobs if "end" in holder.actions else ()
    if sum(child.bytes_on(gpu.uuid) for child in children) >= max(worthwhile, 1):
        there = [child for child in children if child.bytes_on(gpu.uuid)]
        name = there[0].name if len(there) == 1 else f"{len(there)} child processes"
        pids = tuple(child.pid for child in there)
        yield Remedy("end", f"End {name} in {holder.label}", holder.id, pids=pids)


def can_grow_on_demand(holder: Holder) -> bool:
    return holder.kernel is not None and not holder.kernel.grow_on_demand


def move_remedies(
    gpu: Gpu, needed_bytes: int, holder_id: str | None, allowed_gpus: Iterable[Gpu], state: State
) -> list[Remedy]:
    """The freest other GPU, if it has room for that much and for what the holder has now."""
    mover = state.holder(holder_id) if holder_id else None
    needed_bytes += mover.bytes_on(gpu.uuid) if mover else 0
    roomy = [
        other
        for other in allowed_gpus
        if other.uuid != gpu.uuid
        and other.problem is None
        and (other.free_bytes or 0) >= needed_bytes
        and not (other.exclusive and rivals_on(state, other, holder_id))
    ]
    if not roomy:
        return []
    best = max(roomy, key=lambda other: other.free_bytes or 0)
    return [Remedy("use_gpu", f"Use GPU {best.index}", holder_id, best.uuid)]
