"""Adds what only the guard knows about its kernels to their holders."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...attribution.snapshot import Snapshot, biggest_first
from ...driver.visible_devices import GROW_ON_DEMAND
from ...model import FrameworkMemory, GpuMemory, Holder, Job, KernelTraits, Reach, State, Usage
from ..kernel import Kernel
from ..launch import Launch

_FRAMEWORK_NAMES = {"tensorflow": "TensorFlow", "jax": "JAX", "rapids": "RAPIDS"}
_REMOTE = "This kernel runs on another machine, whose GPUs cannot be seen from here."


def with_kernels(snapshot: Snapshot, kernels: Iterable[Kernel]) -> State:
    """Return the state with its kernels described, and with the parked and remote ones added."""
    state = snapshot.state
    by_id = {kernel.holder_id: kernel for kernel in kernels}
    if not by_id:
        return state
    holders = [holder for holder in state.holders if holder.id not in by_id]
    surveyed = {holder.id: holder for holder in state.holders if holder.id in by_id}
    for key, kernel in by_id.items():
        holder = surveyed.get(key)
        if holder or kernel.listing.remote or (kernel.launch and kernel.launch.park.is_off_gpu):
            holder = holder or Holder(key, "kernel", kernel.label, kernel.id)
            holders.append(_describe(holder, kernel, snapshot))
    return replace(state, holders=biggest_first(holders))


def _describe(holder: Holder, kernel: Kernel, snapshot: Snapshot) -> Holder:
    launch, listing = kernel.launch, kernel.listing
    is_console = listing.console_name is not None
    connections = 1 if listing.outside else listing.connections  # Its own program's.
    traits = KernelTraits(listing.paths, is_console, connections, pinned=kernel.choices.pinned)
    if launch is None:
        return replace(holder, note=_REMOTE, kernel=replace(traits, remote=True))

    cells, park = launch.cells, launch.park
    # Before the agent is in, a cell may have begun that our socket was too late to hear of.
    running = (
        cells.running or launch.blocked_threads > 0 or (not launch.agent.is_ready and listing.busy)
    )
    if park.is_off_gpu:
        lost = park.phase == "lost"
        holder = replace(
            holder, state="lost" if lost else "parked", idle_since=None, bytes=holder.bytes or 0
        )
    elif running:
        holder = replace(holder, state="busy", idle_since=None)
    if holder.idle_since and cells.last_used:
        # A short cell can have come and gone since the reading.
        holder = replace(holder, idle_since=max(holder.idle_since, cells.last_used))
    children = _children(snapshot, launch)
    cuda_failure = launch.agent.status.get("cuda_failure")
    reach: tuple[Reach, ...] = ("agent",) if launch.agent.is_ready and not cuda_failure else ()
    return replace(
        holder,
        kind="process" if listing.outside else "kernel",
        label=kernel.label,
        reach=(*reach, "signal", "outside") if listing.outside else reach,
        jobs=children,
        peak_bytes=max(launch.peak_bytes, holder.peak_bytes or 0) or None,
        memory=_memory(launch, snapshot.state, children),
        note=park.trouble if park.is_off_gpu else _why_release_cannot_help(kernel, launch),
        kernel=replace(
            traits,
            running_cell=running,
            cell_waits=cells.held,
            serving=holder.id in snapshot.serving,
            grow_on_demand=GROW_ON_DEMAND.items() <= launch.environment.items(),
            resume_needs=tuple(Usage(*need) for need in launch.resume_needs.items()),
            tensors_refusal=cuda_failure or launch.agent.status.get("tensors_refusal"),
            background_work=tuple(launch.agent.status.get("background_work", ())),
            parked_by=park.method if park.is_off_gpu else None,
            stays=park.stays,
        ),
    )


def _children(snapshot: Snapshot, launch: Launch) -> tuple[Job, ...]:
    """Return the kernel's child processes that are on a GPU.

    Only the agent can tell a kernel from its children, since a launcher may come before it.
    """
    if (itself := snapshot.member(launch.id, launch.agent.status.get("pid"))) is None:
        return ()
    return snapshot.jobs(launch.id, snapshot.sizes(launch.id).keys() - set(itself.lineage()))


def _memory(launch: Launch, state: State, children: Sequence[Job]) -> FrameworkMemory | None:
    status = launch.agent.status
    if not status or status["cuda_failure"] or launch.park.is_off_gpu:
        return None
    by_gpu = []
    for gpu, device in launch.devices(state.gpus).items():
        cache = device["cache_bytes"]
        pinned = launch.agent.pinned_by_error.get(device["ordinal"], 0)
        without_cache = 0 if status["keeps_memory"] or children else None
        releasable = without_cache if cache is None else cache + pinned
        by_gpu.append(
            GpuMemory(
                gpu,
                cache,
                device["live_bytes"],
                releasable,
                device["movable_bytes"],
                is_complete=device["is_complete"],
                traceback_bytes=launch.agent.kept_by_traceback.get(device["ordinal"], 0),
            )
        )
    releasable = _total(part.releasable_bytes for part in by_gpu)
    return FrameworkMemory(
        tuple(status["frameworks"]),
        cache_bytes=_total(part.cache_bytes for part in by_gpu),
        live_bytes=_total(part.live_bytes for part in by_gpu),
        # Release does not reach a child.
        releasable_bytes=(releasable or 0) if children else releasable,
        preallocated=status["preallocated"],
        managed=status["has_managed"]
        or any(device["managed_bytes"] for device in status["devices"]),
        movable_bytes=sum(part.movable_bytes for part in by_gpu),
        by_gpu=tuple(by_gpu),
    )


def _total(sizes: Iterable[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


def _why_release_cannot_help(kernel: Kernel, launch: Launch) -> str | None:
    if not kernel.listing.is_python:
        return "Release needs a Python kernel. This one gives its memory back when it restarts."
    if cuda_failure := launch.agent.status.get("cuda_failure"):
        return str(cuda_failure)
    if launch.agent.refusal:
        return f"{launch.agent.refusal} This one gives its memory back when it restarts."
    if names := launch.agent.status.get("keeps_memory"):
        subject = " and ".join(_FRAMEWORK_NAMES.get(name, name) for name in names)
        verb = "keep their" if len(names) > 1 else "keeps its"
        return f"{subject} {verb} memory until the kernel exits, so Release cannot free it."
    return None
