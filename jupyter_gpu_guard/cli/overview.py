"""Merges the states of several servers into one. Nothing here touches the machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace

from ..attribution.snapshot import Snapshot, biggest_first
from ..attribution.suspects import with_suspects
from ..model import Gpu, Holder, State
from ..servers import Server


@dataclass(frozen=True)
class Overview:
    """The merged state, and who can act on each holder in it."""

    state: State
    #: What this process's own driver shows, which a server in another job may not share.
    local: Snapshot
    #: The server that acts on each holder, or ``None`` where this process must.
    servers: Mapping[str, Server | None]
    #: Whether any server has answered.
    has_servers: bool


def merge(by_server: Mapping[Server, State], local: Snapshot) -> Overview:
    """Return each kernel and terminal as its own server knows it, and everything else once."""
    views: list[tuple[Server | None, State]] = [*by_server.items(), (None, local.state)]
    views = [view for view in views if view[1].gpus] or views[:1]
    kernels = [
        (server, holder)
        for server, state in views
        for holder in state.holders
        if holder.kind == "kernel" or (holder.kernel and not holder.kernel.guarded_elsewhere)
    ]
    in_kernels = {pid for _, holder in kernels for pid in holder.pids}
    terminals = ((s, h) for s, state in views for h in state.holders if h.kind == "terminal")
    found = kernels + [(s, _without(h, in_kernels)) for s, h in terminals if {*h.pids} - in_kernels]
    claimed = {pid for _, holder in found for pid in holder.pids}
    gpus: dict[str, Gpu] = {}
    for server, state in views:
        # A GPU's figures and its other holders come from one reading, so that they add up.
        new = {gpu.uuid: gpu for gpu in state.gpus if gpu.uuid not in gpus}
        gpus |= new
        known = {holder.id for _, holder in found}
        for holder in state.holders:
            unseen = holder.id not in known and claimed.isdisjoint(holder.pids)
            if unseen and any(map(holder.is_on, new)):
                found.append((server, holder))
    holders = biggest_first([holder for _, holder in found])
    oldest = next((state for _, state in views if state.status == "stale"), views[0][1])
    with_queue = next((state for _, state in views if state.waiting or state.reserved), oldest)
    merged = replace(
        oldest,
        gpus=tuple(gpus.values()),
        waiting=with_queue.waiting,
        reserved=with_queue.reserved,
        takes_turns=any(state.takes_turns for state in by_server.values()),
    )
    servers = {holder.id: server for server, holder in found}
    return Overview(with_holders(merged, holders), local, servers, bool(by_server))


def with_holders(state: State, holders: tuple[Holder, ...]) -> State:
    """Return the state with these holders, and with what they leave unattributed."""
    gpus = tuple(_balance(gpu, holders) for gpu in state.gpus)
    return with_suspects(replace(state, gpus=gpus, holders=holders))


def _without(terminal: Holder, pids: Set[int]) -> Holder:
    """Return a terminal without these jobs, which are kernels that have their own rows."""
    if pids.isdisjoint(terminal.pids):
        return terminal
    jobs = tuple(job for job in terminal.jobs if job.pid not in pids)
    sizes = {use.gpu: sum(job.bytes_on(use.gpu) for job in jobs) for use in terminal.usage}
    usage = tuple(replace(use, bytes=sizes[use.gpu]) for use in terminal.usage if sizes[use.gpu])
    rest = tuple(job.pid for job in jobs)
    return replace(terminal, jobs=jobs, pids=rest, usage=usage, bytes=sum(sizes.values()))


def _balance(gpu: Gpu, holders: Sequence[Holder]) -> Gpu:
    """Return a GPU with the unattributed memory that makes these holders add up."""
    if gpu.used_bytes is None:
        return gpu
    rest = gpu.used_bytes - sum(holder.bytes_on(gpu.uuid) for holder in holders)
    return replace(gpu, unattributed_bytes=max(rest, 0), overcounted=rest < 0)
