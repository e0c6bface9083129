"""Some GPUs as the planner wants them, put together from what their users' servers say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

from ....model import Action, Activity, FrameworkMemory, Gpu, GpuMemory, Holder, KernelTraits, Usage
from ...messages import GpuReport, Occupant, Share
from .seats import Seat

#: Who is least recently used gives way first, and so a user over the budget is made that.
_AGES_AGO = timedelta(days=365 * 1000)
_ACTIONS: dict[str, Action] = {"release": "release", "tensors": "park"}


@dataclass(frozen=True)
class Picture:
    gpus: tuple[Gpu, ...]
    holders: tuple[Holder, ...]
    #: By holder id.
    kernels: dict[str, tuple[Seat, list[Occupant]]]


def agreed_reading(uuid: str, seats: Sequence[Seat], since: float) -> GpuReport | None:
    """The median of those since then, with one voice for each user. A tie goes to more room,
    which a server checks for itself before it grants any.
    """
    readings = {}
    for seat in sorted(seats, key=lambda seat: seat.read_at):
        assert seat.standing
        # Others do not keep their figures up to date.
        claims, occupants = seat.standing.claims, seat.standing.occupants
        is_involved = any(uuid in c.sizes for c in claims) or any(o.gpu == uuid for o in occupants)
        for gpu in seat.standing.report.gpus if is_involved and seat.read_at >= since else ():
            if gpu.uuid == uuid and gpu.free_bytes is not None:
                readings[seat.user] = gpu
    ranked = sorted(readings.values(), key=lambda gpu: gpu.free_bytes or 0)
    return ranked[len(ranked) // 2] if ranked else None


def take_picture(
    readings: Sequence[GpuReport],
    seats: Sequence[Seat],
    shares: Mapping[str, Mapping[str, Share]],
    as_planned: Callable[[str, Holder], Holder],
) -> Picture:
    """``shares`` are by GPU and user. ``as_planned`` has the last word on a user's kernel."""
    kernels: dict[str, tuple[Seat, list[Occupant]]] = {}
    by_user: dict[tuple[str, str], list[Occupant]] = defaultdict(list)
    for seat in seats:
        for one in seat.standing.occupants if seat.standing else ():
            if one.gpu in shares:
                kernels.setdefault(seat.holder_id(one.holder), (seat, []))[1].append(one)
                by_user[one.gpu, seat.user].append(one)
    holders = [as_planned(seat.user, _kernel(key, parts)) for key, (seat, parts) in kernels.items()]
    gpus = []
    for reading in readings:
        uuid = reading.uuid
        for user, share in shares[uuid].items():
            holders += _rest_of(user, share, by_user[uuid, user])
        nobodys = max((reading.used_bytes or 0) - sum(h.bytes_on(uuid) for h in holders), 0)
        unattributed = min(reading.unattributed_bytes or 0, nobodys)
        if nobodys > unattributed:  # Of people who are not on the Hub, and whose jobs may end.
            usage = (Usage(uuid, nobodys - unattributed),)
            holders.append(Holder(uuid, "other_user", "", usage=usage))
        sizes = reading.total_bytes, reading.used_bytes, reading.free_bytes, unattributed
        gpus.append(Gpu(uuid, reading.index, reading.name, *sizes))
    return Picture(tuple(gpus), tuple(holders), kernels)


def first_to_give_way(holder: Holder) -> Holder:
    return replace(holder, idle_since=(holder.idle_since or datetime.now(timezone.utc)) - _AGES_AGO)


def _kernel(key: str, parts: list[Occupant]) -> Holder:
    first = parts[0]
    return Holder(
        key,
        "kernel",
        "",
        # What makes room for its own user's need is about to be free, or about to be busy.
        state="busy" if first.is_giving_way else first.state,
        idle_since=first.idle_since,
        usage=tuple(Usage(part.gpu, part.bytes) for part in parts),
        actions=tuple(_ACTIONS[way] for way in first.ways),
        memory=FrameworkMemory(
            by_gpu=tuple(GpuMemory(p.gpu, p.cache_bytes, 0, None, p.movable_bytes) for p in parts)
        ),
        kernel=KernelTraits(park_methods=("tensors",)),
    )


def _rest_of(user: str, share: Share, kernels: list[Occupant]) -> Iterator[Holder]:
    """A user's jobs, and the kernels of their servers that take no part."""
    rest = (share.bytes or 0) - sum(one.bytes for one in kernels)
    idle_kernels = sum(one.bytes for one in kernels if one.state in ("idle", "parked"))
    idle = max(min(share.idle_bytes - idle_kernels, rest), 0)
    sizes: dict[Activity, int] = {"idle": idle, "busy": rest - idle}
    for state, size in sizes.items():
        if size > 0:
            key, usage = f"{state}/{share.gpu}/{user}", (Usage(share.gpu, size),)
            yield Holder(key, "other_user", "", state=state, usage=usage)
