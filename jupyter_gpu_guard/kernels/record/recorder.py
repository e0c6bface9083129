"""Fills each launch's record, from its agent's measurements and the driver's readings."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace

from ...agent.peaks import Change
from ...agent.protocol import LEAST_CHANGE_BYTES, MOST_SOURCE_CHARACTERS, hash_of_code
from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks
from ...model import CellMemory, CellRun, Holder
from ...units import NOTICEABLE_BYTES
from ..kernel import Kernel
from ..launch import Event, Launch
from ..link import Message
from ..monitor.monitor import Monitor
from ..registry import KernelRegistry
from .by_driver import DriverMeter, DriverRun, Sizes
from .stored import StoredRecords

#: The frameworks whose counters the agent reads.
_COUNTED = {"pytorch", "tensorflow", "jax"}
#: A cell that is queued begins sooner than this after the one before it.
_PAUSE_SECONDS = 0.1


class Recorder:
    """Keeps ``Launch.record``. The frameworks' figures come first, and the driver's fill in."""

    def __init__(self, registry: KernelRegistry, monitor: Monitor, tasks: Tasks) -> None:
        self._registry, self._monitor, self._tasks = registry, monitor, tasks
        self._stored = StoredRecords(registry)
        self._meters: dict[Launch, DriverMeter] = {}
        registry.events.connect(self._on_event)
        monitor.readings.connect(self._on_reading)

    def _on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        if event == "launched":
            self._meters[launch] = DriverMeter()
        meter, cells = self._meters[launch], launch.cells
        if event == "cell_entered":
            earlier = meter.begin(cells.last_source, cells.last_count, time.monotonic())
            _add_from_driver(launch, earlier)
        elif event == "cell_failed":
            self._stored.mark_partial(kernel)
            if meter.run:
                meter.run.failed = True
        elif event == "cell_measured":
            self._on_measured(kernel, launch, launch.said[event])
        elif event == "cell_ended" and not cells.running:
            meter.end(time.monotonic())
            if meter.run and _needs_driver(launch, meter.run):
                self._tasks.start(self._read_after(meter, meter.run))
        elif event == "park_changed":
            meter.forget(time.monotonic())
        elif event == "ended":
            _add_from_driver(launch, self._meters.pop(launch).run)
            self._stored.finish(kernel, launch)

    def _on_measured(self, kernel: Kernel, launch: Launch, said: Message) -> None:
        record, meter = launch.record, self._meters[launch]
        has_uncounted = not _COUNTED.issuperset(said["frameworks"])
        if meter.run:
            has_uncounted = meter.run.has_uncounted = has_uncounted or meter.run.has_uncounted
        changes = {d["ordinal"]: Change(*map(d.get, Change._fields)) for d in said["devices"]}
        run = _run_from_agent(said, changes, has_uncounted)
        sized = zip(run.memory, changes.values(), strict=True)
        changed = [memory for memory, change in sized if change.size >= LEAST_CHANGE_BYTES]
        record.add(run, changed)
        record.has_offloaded_model |= said["has_offloaded_model"]
        if changed:
            meter.discount(max(map(_taken, changes.values())), time.monotonic())
            launch.peak_bytes = max(launch.peak_bytes, record.live_peak_bytes)
            self._stored.raise_peaks(kernel, launch)
        # With a model that did not fit, the cell took what was free, and not what it needs.
        if changes and not said["has_offloaded_model"]:
            stored = kernel.choices.cell_needs
            needs = record.needs.add(run.code_hash, changes, stored, failed=run.failed)
            self._stored.store_needs(kernel, needs)

    def _on_reading(self, snapshot: Snapshot) -> None:
        state, began_at = snapshot.state, time.monotonic() - self._monitor.age
        holders = {holder.id: holder for holder in state.holders if holder.kernel}
        for kernel, launch in self._registry.launches() if state.status == "ok" else ():
            holder, meter = holders.get(launch.id), self._meters[launch]
            launch.note_gpus(state.gpus)
            count, cell_id = launch.agent.status.get("latest_cell") or (None, None)
            if meter.run and meter.run.execution_count == count:
                meter.run.cell_id = cell_id
            if meter.run and holder and holder.jobs:
                meter.run.has_uncounted = True
            sizes = _sizes(holder) if launch.park.phase == "running" else None
            _add_from_driver(launch, meter.read(sizes, began_at))
            if holder and holder.usage:
                _raise_peaks(launch, holder)
            # The cell of a script that has exited is known only once nothing is held.
            if launch.record.peak_bytes or (holder and holder.usage):
                self._stored.raise_peaks(kernel, launch)

    async def _read_after(self, meter: DriverMeter, run: DriverRun) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        if meter.run is run:
            await self._monitor.fresh(background=True)


def _needs_driver(launch: Launch, run: DriverRun) -> bool:
    """Return whether a cell may have changed memory that its frameworks do not count."""
    imported = launch.said.get("framework_imported")
    frameworks = {*launch.agent.status.get("frameworks", ())}
    frameworks |= {imported["framework"]} if imported else set()
    has_uncounted = not frameworks <= _COUNTED if frameworks else launch.peak_bytes > 0
    return has_uncounted or run.has_uncounted or any(map(run.grew_on, run.highest))


def _taken(change: Change) -> int:
    """Return what the frameworks took from the driver, or where they do not say, the least."""
    return change.peak - change.before if change.taken is None else change.taken


def _run_from_agent(said: Message, changes: dict[int, Change], has_uncounted: bool) -> CellRun:
    def limit(change: Change) -> int | None:
        return None if has_uncounted or change.may_hide_peak else change.peak_limit

    memory = (
        CellMemory("framework", c.before, c.peak, limit(c), c.after - c.before, ordinal=ordinal)
        for ordinal, c in changes.items()
    )
    return CellRun(
        said["source"],
        said["code_hash"],
        said["execution_count"],
        said["cell_id"],
        said["failed"],
        tuple(memory),
        frozenset(said["new_names"]),
        frozenset(said["kept_names"]),
    )


def _add_from_driver(launch: Launch, seen: DriverRun | None) -> None:
    """Record a cell by the driver's figures, if it grew, or has freed what it took before."""
    if seen is None or not (seen.highest or seen.before):
        return
    record, figures = launch.record, seen.memory()
    run = record.run(seen.execution_count) or CellRun(
        seen.source[:MOST_SOURCE_CHARACTERS],
        hash_of_code(seen.source),
        seen.execution_count,
        seen.cell_id,
        seen.failed,
    )

    def has_freed_its_own(memory: CellMemory) -> bool:
        return (memory.left_bytes or 0) <= -NOTICEABLE_BYTES and record.has(run, memory)

    if changed := [m for m in figures if seen.grew_on(m.gpu) or has_freed_its_own(m)]:
        record.add(replace(run, memory=tuple(figures)), changed)


def _raise_peaks(launch: Launch, holder: Holder) -> None:
    record, status = launch.record, launch.agent.status
    record.has_offloaded_model |= bool(status.get("has_offloaded_model"))
    # A pool that was taken up front says how big the card is, not what was needed.
    needed = () if holder.memory and holder.memory.preallocated else holder.usage
    record.peak_bytes = max([record.peak_bytes, *(usage.bytes or 0 for usage in needed)])
    live = (device["peak_bytes"] for device in status.get("devices", ()))
    record.live_peak_bytes = max([record.live_peak_bytes, *live])


def _sizes(holder: Holder | None) -> Sizes:
    usages = holder.usage if holder else ()
    if any(usage.basis != "driver" for usage in usages):
        return None
    return {usage.gpu: usage.bytes or 0 for usage in usages}
