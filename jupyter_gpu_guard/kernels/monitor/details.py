"""Lists one holder's processes and variables, which the shared reading leaves out."""

from __future__ import annotations

from dataclasses import replace

from ...attribution.snapshot import Snapshot
from ...model import Holder, HolderDetails, ProcessShare, RefusedError
from ..launch import Launch
from .monitor import Monitor
from .parts import Report, parts_of, variables_by_gpu

_MOST_PROCESSES = 100
_CUT_SHORT = "The search was cut short, so the list may be incomplete."
_FROZEN = "gc.freeze() is in force, so dropping these may free nothing until gc.unfreeze()."


async def holder_details(monitor: Monitor, holder: Holder, launch: Launch | None) -> HolderDetails:
    """Return a holder's processes and, for a kernel, its variables, its parts and its cells."""
    details = await _what_it_holds(monitor, holder, launch)
    return replace(details, cells=launch.record.cells()) if launch else details


async def _what_it_holds(monitor: Monitor, holder: Holder, launch: Launch | None) -> HolderDetails:
    if launch is None or launch.park.is_parked_by_driver:
        note = "The kernel is parked." if launch else None
        return HolderDetails(_processes(await monitor.recent(), holder), variables_note=note)
    try:
        report = await launch.agent.work("inspect", within=15, gpu_is_quiet=holder.state == "idle")
    except RefusedError as refusal:
        snapshot = await monitor.recent()
        holder = snapshot.state.holder(holder.id) or holder
        parts = parts_of(holder, launch.devices(snapshot.state.gpus), refusal.message)
        return HolderDetails(_processes(snapshot, holder), (), refusal.message, parts=parts)
    snapshot = await monitor.fresh()
    holder = snapshot.state.holder(holder.id) or holder
    devices = launch.devices(snapshot.state.gpus, report)
    return HolderDetails(
        _processes(snapshot, holder),
        variables_by_gpu(report, devices),
        _variables_note(report),
        report["history_bytes"],
        # The variables of a parked kernel are no part of what it has on the GPU.
        parts_of(
            holder,
            devices,
            holder.kernel.stays if holder.kernel and holder.kernel.stays else report,
        ),
    )


def _variables_note(report: Report) -> str | None:
    if report["truncated"]:
        return _CUT_SHORT
    return _FROZEN if report["frozen"] else None


def _processes(snapshot: Snapshot, holder: Holder) -> tuple[ProcessShare, ...]:
    sizes = snapshot.sizes(holder.id)
    members = () if holder.kind == "other_user" else snapshot.members.get(holder.id, ())
    largest = sorted(members, key=lambda p: (p not in sizes, -(sizes.get(p) or 0), p.pid))
    usage = {job.pid: job.usage for job in snapshot.jobs(holder.id, largest[:_MOST_PROCESSES])}
    return tuple(
        ProcessShare(process.pid, process.program.label, sizes.get(process, 0), usage[process.pid])
        for process in largest[:_MOST_PROCESSES]
    )
