"""The three findings about GPU memory: others took it, the code did, or its framework did."""

from __future__ import annotations

from collections.abc import Iterator

from ..model import Finding, Gpu, Holder, Remedy, Shortage, Variable
from ..room.remedies import HEADROOM_BYTES, end_children, move_remedies, remedies_for_room
from ..room.wording import describe_holder
from ..units import MIB, format_bytes
from ..visible_devices import GROW_ON_DEMAND
from .facts import Facts
from .pressure import Pressure
from .signatures import Match
from .wording import advice

_LIBRARIES = ("cuDNN", "cuBLAS", "cuSOLVER", "cuSPARSE", "cuFFT", "cuRAND", "NCCL")
_MOST_VARIABLES = 3
_HISTORY = frozenset({"Out", "sys.last_traceback"})
_WORTH_FREEING_BYTES = 64 * MIB
#: Its context, and what it sets aside for CUDA's libraries.
_LEFT_BY_TENSORFLOW = 2048 * MIB
_KEPT = {
    "module": "Empty what keeps it, as with cache_clear() for an lru_cache, and run again.",
    "frozen": "Run gc.unfreeze() and gc.collect(), and run again.",
}


def contention(match: Match, facts: Facts, pressure: Pressure) -> Finding:
    gpu, blamed = pressure.gpu, _blamed(pressure)
    opening = _opening(match, pressure)
    shortage = _shortage(facts, pressure, opening)
    if not (gpu and blamed):
        summary = (
            f"{opening} Processes that have ended, or cannot be seen from here, held "
            f"{format_bytes(pressure.others)} of its {format_bytes(pressure.total)}."
        )
        remedies = _room(facts, pressure, ())
        return Finding("contention", summary, remedies=remedies, shortage=shortage)
    described = [f"{describe_holder(holder, gpu, facts.observed_at)}." for holder in blamed]
    return Finding(
        "contention",
        " ".join((opening, *described[:2])),
        holders=tuple(holder.id for holder in blamed),
        evidence=tuple(described[2:]),
        remedies=_room(facts, pressure, blamed),
        shortage=shortage,
    )


def _opening(match: Match, pressure: Pressure) -> str:
    if pressure.gpu and pressure.gpu.exclusive:
        return "The GPU admits one process at a time, and it is taken."
    if match.signature.slow:
        return "Part of the model is on the CPU, where it is slow, for lack of room on the GPU."
    state = "The GPU is full" if pressure.full else "The GPU has too little room"
    library = next((name for name in _LIBRARIES if name.lower() in match.quote.lower()), None)
    article = "an" if library == "NCCL" else "a"
    return f"{state}: this is not {article} {library} problem." if library else f"{state}."


def _blamed(pressure: Pressure) -> tuple[Holder, ...]:
    """The rivals that held a real part of what others held."""
    if pressure.gpu is None:
        return ()
    if pressure.gpu.exclusive:
        return tuple(rival for rival in pressure.rivals if rival.kind != "desktop")
    sizes = [rival.bytes_on(pressure.gpu.uuid) for rival in pressure.rivals]
    least = max(max(sizes, default=0) / 4, pressure.others / 12)
    return tuple(rival for rival, size in zip(pressure.rivals, sizes, strict=True) if size >= least)


def _needed(pressure: Pressure, gpu: Gpu) -> int:
    """The free memory with which it would have gone on."""
    needed, free = max(pressure.requested or 0, HEADROOM_BYTES), gpu.free_bytes or 0
    # What is free now was not enough: the process has let go of its part since.
    return needed if needed > free else min(free + needed, pressure.total)


def _shortage(facts: Facts, pressure: Pressure, opening: str) -> Shortage | None:
    if (gpu := pressure.gpu) is None:
        return None
    own = facts.holder.bytes_on(gpu.uuid) if facts.holder else 0
    reachable = (gpu.free_bytes or 0) + (gpu.used_bytes or 0)
    return Shortage(gpu.uuid, min(own + _needed(pressure, gpu), reachable), opening)


def _room(facts: Facts, pressure: Pressure, blamed: tuple[Holder, ...]) -> tuple[Remedy, ...]:
    gpu = pressure.gpu
    if gpu is None:
        return ()
    needed, among = _needed(pressure, gpu), {holder.id for holder in blamed}
    return remedies_for_room(facts.state, gpu, needed, facts.holder_id, facts.allowed_gpus, among)


def capped(facts: Facts, pressure: Pressure) -> Finding | None:
    """TensorFlow refused what the GPU has room for, and a restart would raise its limit."""
    gpu = pressure.gpu
    if gpu is None or gpu.uuid not in facts.limits or pressure.full:
        return None
    limit, live = facts.limits[gpu.uuid]
    after_restart = pressure.free + (pressure.own or 0) - _LEFT_BY_TENSORFLOW
    if after_restart < max(limit + HEADROOM_BYTES, live + (pressure.requested or 0)):
        return None
    summary = (
        f"TensorFlow fixed its limit at {format_bytes(limit)} when it first used the GPU, which "
        f"was crowded then. {format_bytes(pressure.free)} is free now. Only a restart raises it."
    )
    restart = Remedy("restart", "Restart this kernel", facts.holder_id)
    return Finding("contention", summary, remedies=(restart,))


def preallocation(match: Match, facts: Facts, pressure: Pressure) -> Finding:
    settings = " ".join(f"{name}={value}" for name, value in GROW_ON_DEMAND.items())
    remedy = Remedy("command", "Take memory only as needed", command=f"export {settings}")
    if facts.holder and facts.holder.kernel:
        remedy = Remedy("grow_on_demand", "Restart to grow on demand", facts.holder_id)
    summary = (
        f"{_opening(match, pressure)} This process's own framework took "
        f"{format_bytes(pressure.own)} up front, and left too little for its libraries."
    )
    return Finding("preallocation", summary, remedies=(remedy,))


def grows_on_demand(facts: Facts) -> bool:
    kernel = facts.holder.kernel if facts.holder else None
    return bool(kernel and kernel.grow_on_demand) or any(
        facts.environment.get(name, "").lower() == value for name, value in GROW_ON_DEMAND.items()
    )


def own_usage(match: Match, facts: Facts, pressure: Pressure, reloaded: Variable | None) -> Finding:
    largest = [v for v in facts.variables if v.bytes >= _WORTH_FREEING_BYTES][:_MOST_VARIABLES]
    tips = advice(match.signature.says or "own_usage")
    if elsewhere := _held_elsewhere(facts, pressure):
        # A smaller batch is no answer while that much is held by something else.
        explanation, remedies = elsewhere
        summary, tips = f"{_opening(match, pressure)} {explanation}", ()
    elif reloaded and not reloaded.kept_by:
        summary = (
            f"This cell loads `{reloaded.name}` again while the old one "
            f"({format_bytes(reloaded.bytes)}) is alive. Drop it and run again."
        )
        # Releasing the half-loaded copy alone would only let the cell fail in the same way.
        half_loaded = facts.traceback_bytes >= _WORTH_FREEING_BYTES
        remedies = [*_drops(facts, [reloaded], half_loaded), *_history_remedies(facts)]
    else:
        summary = _own_summary(match, pressure, largest)
        remedies = [*_history_remedies(facts), *_drops(facts, largest)]
    if gpu := pressure.gpu:
        needed = max(pressure.requested or 0, HEADROOM_BYTES, (gpu.free_bytes or 0) + 1)
        remedies += move_remedies(gpu, needed, facts.holder_id, facts.allowed_gpus, facts.state)
    return Finding(
        "own_usage",
        summary,
        evidence=tuple(_own_evidence(match, facts, largest)),
        remedies=(*remedies, *tips),
    )


def _held_elsewhere(facts: Facts, pressure: Pressure) -> tuple[str, list[Remedy]] | None:
    """Where most of the kernel's memory is not the notebook's to drop, whose it is."""
    gpu, holder, own = pressure.gpu, facts.holder, pressure.own or 0
    if gpu is None or holder is None or holder.kernel is None or own < pressure.total / 4:
        return None
    if pressure.requested and pressure.requested > pressure.total:
        return None
    total = format_bytes(pressure.total)
    children = [child for child in holder.jobs if child.bytes_on(gpu.uuid)]
    if 2 * (held := sum(child.bytes_on(gpu.uuid) for child in children)) >= own:
        who = f"{len(children)} child processes of this kernel hold"
        if len(children) == 1:
            who = f"This kernel's child process {children[0].name} (PID {children[0].pid}) holds"
        return f"{who} {format_bytes(held)} of the {total}.", [end_children(holder, gpu)]
    for part in facts.parts:
        if part.gpu == gpu.uuid and part.reference in _KEPT and 2 * part.bytes >= own:
            nameless = f"{format_bytes(part.bytes)} of the {total} is in no variable."
            return f"{nameless} {part.detail}", [Remedy("advice", _KEPT[part.reference])]
    return None


def _own_summary(match: Match, pressure: Pressure, largest: list[Variable]) -> str:
    total = format_bytes(pressure.total)
    if pressure.requested and pressure.requested > pressure.total:
        asked = format_bytes(pressure.requested)
        return f"This code asks for {asked} at once, and the whole GPU has {total}."
    if pressure.own and pressure.own >= pressure.total / 2:
        detail = f"This process itself holds {format_bytes(pressure.own)} of the {total}"
    else:
        detail = f"This code needs more than fits in {total}, and no other process is to blame"
    names = ", ".join(f"`{v.name}` ({format_bytes(v.bytes)})" for v in largest)
    return f"{_opening(match, pressure)} {detail}{f'; the largest: {names}' if names else ''}."


def _own_evidence(match: Match, facts: Facts, largest: list[Variable]) -> Iterator[str]:
    for variable in largest:
        yield f"`{variable.name}` ({variable.type}) holds {format_bytes(variable.bytes)}."
    if facts.traceback_bytes:
        yield f"The error's traceback keeps {format_bytes(facts.traceback_bytes)} alive."
    if match.from_preallocator and grows_on_demand(facts):
        yield "Grow on demand is on. It can fragment memory, so this may fit with it off."


def _history_remedies(facts: Facts) -> Iterator[Remedy]:
    """Ways to free what earlier cells left behind under no name."""
    if facts.traceback_bytes >= _WORTH_FREEING_BYTES:
        label = f"Release the {format_bytes(facts.traceback_bytes)} that the traceback holds"
        yield Remedy("release", label, facts.holder_id)
    if facts.history_bytes - facts.traceback_bytes >= _WORTH_FREEING_BYTES:
        yield Remedy("drop", "Drop the output history", facts.holder_id, history=True)


def _drops(facts: Facts, variables: list[Variable], history_too: bool = False) -> Iterator[Remedy]:
    offered: set[str] = set()
    for variable in variables:
        # Memory that two names share comes back only when both go.
        names = (variable.name, *(name for name in variable.shared_with if name not in _HISTORY))
        history = history_too or not _HISTORY.isdisjoint(variable.shared_with)
        label = f"Drop {', '.join(names)}{' and the history' if history else ''}"
        if variable.name not in offered and not variable.kept_by:
            yield Remedy("drop", label, facts.holder_id, names=names, history=history)
        offered.update(names)
