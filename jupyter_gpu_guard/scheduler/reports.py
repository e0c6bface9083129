"""Turns a state into what the scheduler plans with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import psutil
from msgspec.structs import replace

from ..attribution.snapshot import Snapshot
from ..driver.host_memory import host_memory
from ..model import Gpu, Holder, State
from .core.messages import Holding, HostRam, Queued, Reading, Report, Request, Status
from .core.planner import GpuQueue, Totals, as_queued, fits_of
from .options import size_at_most
from .wording import as_text

#: Returns what a holder has on a GPU, with what the client knows beyond ``holding_of``.
Describe = Callable[[Holder, Gpu], Holding]

_BEING = {"release": "released", "unload": "unloaded", "park": "parked"}
_TICKS = "Something in it keeps running in the background, without using the GPU."


def holding_of(holder: Holder, gpu: Gpu) -> Holding:
    """Return what a holder has on a GPU, with no evictions on offer."""
    size = holder.bytes_on(gpu.uuid)
    return Holding(
        holder.id,
        size,
        holder.state,
        as_text(holder.label),
        holder.pids,
        hidden=size_at_most(holder, gpu) - size,
        cache=holder.memory.cache_on(gpu.uuid) if holder.memory else 0,
        last_used=holder.idle_since.timestamp() if holder.idle_since else 0,
        doing=_doing(holder, gpu),
        is_other_user=holder.kind == "other_user",
    )


def report_of(snapshot: Snapshot, status: Status, describe: Describe = holding_of) -> Report:
    """Return a report on the GPUs that the queue is about."""
    requests = [*status.reserved, *(request for request, _ in status.waiting)]
    gpus = {*status.wanted, *(gpu for request in requests for gpu in request.sizes)}
    commands = {r.id: int(r.process.split()[0]) for r in requests if r.process}

    def describe_ticking(holder: Holder, gpu: Gpu) -> Holding:
        holding = describe(holder, gpu)
        runs_cell = bool(holder.kernel and holder.kernel.running_cell)
        if holder.id in snapshot.ticking and holder.state == "busy" and not runs_cell:
            # It may go on for ever, so nobody waits for it. It may be work, so it is not evicted.
            return replace(holding, state="idle", options=(), why_kept=_TICKS)
        return holding

    readings = tuple(
        replace(
            reading, taken={k: snapshot.held_under(p, reading.uuid) for k, p in commands.items()}
        )
        for reading in _readings(snapshot.state, gpus, describe_ticking)
    )
    return Report(sees=tuple(gpu.uuid for gpu in snapshot.state.gpus[:64]), readings=readings)


def read_host_ram() -> HostRam:
    """Read how much RAM parks could take. It blocks."""
    host, machine = host_memory(), psutil.virtual_memory()
    used = machine.total - machine.available
    return HostRam(host.total_bytes, max(host.bytes_for_parks, 0), machine.total, used)


def predict(state: State, status: Status, request: Request) -> Queued | None:
    """Return what a request would wait for if it were made now, or ``None`` if it would go.

    It goes by this state alone, and counts on no eviction.
    """
    earlier = [
        other
        for other, queued in status.waiting
        if other.since < request.since and other.id != request.id
        if other.ready and other.has_place and queued.reason not in ("stuck", "too_large")
    ]
    queues = {
        reading.uuid: GpuQueue(Totals(reading), [other.holder or "" for other in earlier])
        for reading in _readings(state, request.sizes, holding_of)
    }
    for reserved in status.reserved:
        for gpu in reserved.sizes.keys() & queues.keys():
            queues[gpu].reserve(reserved, reserved.sizes[gpu])
    for other in earlier:
        for gpu in other.sizes.keys() & queues.keys():
            queues[gpu].join(other, queues[gpu].fit(other))
    if not (fits := fits_of(request, queues)):
        return Queued(request.id, "no_reading") if request.sizes else None
    return as_queued(request, fits[0], fits[0].reason) if fits[0].reason else None


def _readings(state: State, uuids: Collection[str], describe: Describe) -> Iterable[Reading]:
    usable = (g for g in state.gpus if state.status == "ok" and g.uuid in uuids and not g.problem)
    gpus = {gpu.uuid: gpu for gpu in usable if gpu.free_bytes is not None}
    holdings: dict[str, list[Holding]] = {uuid: [] for uuid in gpus}
    for holder in state.holders if gpus else ():
        for usage in holder.usage:
            if usage.gpu in gpus and holder.kind != "desktop":
                holdings[usage.gpu].append(describe(holder, gpus[usage.gpu]))
    for uuid, gpu in gpus.items():
        yield Reading(
            uuid,
            gpu.free_bytes or 0,
            gpu.index,
            gpu.unattributed_bytes or 0,
            gpu.utilization_percent or 0,
            gpu.exclusive,
            tuple(holdings[uuid]),
        )


def _doing(holder: Holder, gpu: Gpu) -> str:
    if holder.id in gpu.suspects:
        has = "probably has" if len(gpu.suspects) == 1 else "may have"
        state = f" and is {holder.state}" if holder.state in ("idle", "busy") else ""
        return f"{has} the memory{state}"
    if holder.under_way in _BEING:
        return f"is being {_BEING[holder.under_way]}"
    if holder.kernel and holder.kernel.running_cell:
        return "is running a cell"
    if holder.kernel and holder.kernel.cell_waits:
        return "is waiting too"
    return "may be working" if holder.state == "unknown" else f"is {holder.state}"
