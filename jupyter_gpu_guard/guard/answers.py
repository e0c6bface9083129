"""Answers what the API asks of a guard about one holder or kernel."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..diagnosis.advice.explanations import Cell
from ..diagnosis.advice.kernel_doctor import doctor_report
from ..driver.visible_devices import allowed_gpus, visible_gpus
from ..kernels.monitor.details import holder_details
from ..model import (
    DoctorReport,
    Finding,
    GoneError,
    HolderDetails,
    KernelStatus,
    RefusedError,
)
from .guard import Guard


async def describe_holder(guard: Guard, holder_id: str) -> HolderDetails:
    """Return a holder's processes and variables. An outside kernel is adopted first."""
    try:
        await guard.outside.adopt(holder_id)
        note = None
    except RefusedError as refusal:
        note = refusal.message
    snapshot = await guard.monitor.recent()
    if (holder := snapshot.state.holder(holder_id)) is None:
        raise GoneError("No such holder has GPU memory now.")
    local = holder.kernel and not holder.kernel.remote
    launch = guard.registry.launch_of(holder_id) if local else None
    details = await holder_details(guard.monitor, holder, launch)
    return replace(details, variables_note=note) if note else details


async def kernel_status(guard: Guard, kernel_id: str) -> KernelStatus:
    """Return a kernel's warning, explanations, wait and choices, as the API shows them."""
    kernel = await guard.registry.find(kernel_id)
    state = await guard.state(background=True)
    gpus = state.gpus
    launch, choices = kernel.launch, kernel.choices
    warning = guard.warnings.by_launch.get(kernel.holder_id)
    diagnosis = guard.explanations.latest.get(kernel)
    visible = visible_gpus(gpus, launch.cuda_environment()) if launch else None
    allowed = allowed_gpus(gpus, launch.inherited) if launch else ()
    wait, obstacle = guard.waits.describe(kernel)
    return KernelStatus(
        warning=warning.finding if warning else None,
        diagnosis=guard.explanations.current(kernel, diagnosis, state) if diagnosis else None,
        explanations=guard.explanations.under_cells(kernel, state),
        crashed=bool(diagnosis and diagnosis.crashed),
        on_cpu=bool(diagnosis and diagnosis.on_cpu),
        diagnosis_dismissed=bool(diagnosis and diagnosis.dismissed),
        wait=wait,
        waiting=obstacle,
        turn=guard.notes.describe(launch),
        waited_run=guard.waited_runs.latest.get(kernel),
        holder_id=kernel.holder_id,
        wants_gpu=choices.used_gpu or bool(launch and launch.agent.imported_framework),
        warning_seen=bool(warning and warning.seen),
        muted=choices.muted,
        pinned=guard.pins.is_pinned(kernel),
        grow_on_demand=guard.placement.grows_on_demand(choices),
        last_peak_bytes=warning.last_peak_bytes if warning else None,
        gpus=choices.gpus,
        allowed_gpus=tuple(gpu.uuid for gpu in allowed),
        visible_gpus=None if visible is None else tuple(gpu.uuid for gpu in visible),
        choice_overridden=bool(launch and launch.overrides_choice),
        needs_restart=guard.placement.needs_restart(kernel),
        choice_pending=guard.placement.is_pending(kernel),
    )


async def change_kernel(guard: Guard, kernel_id: str, changes: dict[str, Any]) -> KernelStatus:
    """Apply the changes to a kernel's choices and notices, and return the kernel."""
    kernel = await guard.registry.find(kernel_id)
    guard.preferences.check_unlocked(changes)
    seen = changes.pop("warning_seen", None)
    dismissed = changes.pop("diagnosis_dismissed", None)
    if explanation := changes.pop("explanation_dismissed", None):
        guard.explanations.dismiss(kernel, explanation)
    if copy := changes.pop("saved_as", None):
        await guard.registry.copy_choices(kernel, copy)
    if "gpus" in changes:
        guard.placement.check(kernel, changes["gpus"], (await guard.monitor.fresh()).state)
    await guard.registry.change_choices(kernel, changes)
    if seen is not None and (warning := guard.warnings.by_launch.get(kernel.holder_id)):
        warning.seen = seen
    if dismissed is not None and (diagnosis := guard.explanations.latest.get(kernel)):
        diagnosis.dismissed = dismissed
    if kernel.launch and changes.keys() & {"gpus", "grow_on_demand"}:
        if "gpus" in changes:
            guard.placement.choose_again(kernel.launch, changes["gpus"])
        await guard.placement.apply(kernel, wait_for_agent=True)
        await guard.monitor.fresh(background=True)
    guard.changed()
    guard.announce(kernel.id)
    return await kernel_status(guard, kernel_id)


async def wait(
    guard: Guard, kernel_id: str, needed_bytes: int, gpu: str | None = None, hold: bool = True
) -> KernelStatus:
    """Have a kernel's next cell wait until that much is free."""
    await guard.held_cells.join(await guard.registry.find(kernel_id), needed_bytes, gpu, hold)
    return await kernel_status(guard, kernel_id)


async def stop_waiting(guard: Guard, kernel_id: str) -> KernelStatus:
    """End all of a kernel's waits for room."""
    if launch := (await guard.registry.find(kernel_id)).launch:
        guard.turns.stop_waiting(launch)
        await guard.held_cells.leave(launch)
    return await kernel_status(guard, kernel_id)


async def run_parked(guard: Guard, kernel_id: str) -> KernelStatus:
    """Let the waiting cell run while the kernel's tensors stay parked."""
    kernel = await guard.registry.find(kernel_id)
    await guard.registry.launch_of(kernel.holder_id).agent.ask("run_parked")
    return await kernel_status(guard, kernel_id)


async def explain_output(guard: Guard, kernel_id: str, text: str, cell: Cell) -> Finding | None:
    """Return the finding for what a cell raised or printed, if that is a GPU failure."""
    return await guard.failures.explain(await guard.registry.find(kernel_id), text, cell)


async def doctor(guard: Guard, kernel_id: str | None) -> DoctorReport:
    """Return the doctor's report for a kernel's environment, or else for this process's."""
    kernel = await guard.registry.find(kernel_id) if kernel_id else None
    return await doctor_report(await guard.state(), kernel)
