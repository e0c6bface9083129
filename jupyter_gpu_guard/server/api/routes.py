"""The routes that every guard has. After a change, run ``scripts/write-openapi``."""

from __future__ import annotations

from datetime import datetime, timezone
from functools import partial
from typing import get_args

from msgspec import Struct

from ...actions.request import ActionRequest
from ...concurrency import in_thread
from ...diagnosis.advice.explanations import Cell
from ...guard import answers
from ...kernels.monitor.history import INTERVAL_SECONDS, Sample
from ...model import (
    Action,
    BadRequestError,
    Cost,
    DoctorReport,
    EffectivePreferences,
    Finding,
    HolderDetails,
    JournalEntry,
    KernelStatus,
    LogEntry,
    Outcome,
    State,
)
from .bodies import ActionOptions, Body, CellOutput, KernelChange, PreferencesChange, WaitRequest
from .routing import Call, Route

_LOG_LENGTH = 500


class History(Struct):
    """Each GPU's recent memory and load."""

    interval_seconds: float
    #: Samples by GPU UUID, oldest first. Time without readings leaves a gap.
    gpus: dict[str, list[Sample]]


class OutputDiagnosis(Struct):
    """What a cell's output shows."""

    #: Null when the output reports no GPU failure.
    diagnosis: Finding | None


class Journal(Struct):
    """Recent actions and idle notices."""

    #: Oldest first.
    entries: list[JournalEntry]


class Log(Struct):
    """Recent actions and decisions, of all of the user's servers and commands on this machine."""

    #: Oldest first.
    entries: list[LogEntry]


class ScriptTurns(Struct):
    """How a script takes turns through this server."""

    #: The abstract socket on which it asks for room. Null unless turns are on and scripts can wait.
    socket: str | None


async def get_state(call: Call) -> State:
    """Return every GPU and every holder, from a reading at most 1 s old.

    It answers also when the driver is missing or broken.
    """
    return await call.guard.state(background="background" in call.query)


async def get_history(call: Call) -> History:
    """Return the memory and load of each GPU over the last 15 minutes."""
    return History(INTERVAL_SECONDS, call.guard.monitor.history.recent(datetime.now(timezone.utc)))


async def get_holder(call: Call, holder_id: str) -> HolderDetails:
    """Return a holder's processes and, for a kernel, its memory by kind and its variables."""
    return await answers.describe_holder(call.guard, holder_id)


async def act(call: Call, holder_id: str, action: Action, body: ActionOptions) -> Outcome | Cost:
    """Act on a holder, and answer when it is done. A dry run answers with what it would cost."""
    if action not in get_args(Action):
        raise BadRequestError(f"The actions are: {', '.join(get_args(Action))}.")
    if action == "drop" and not (body.names or body.history):
        raise BadRequestError("Say what to drop, with names or history.")
    if body.dry_run and action in ("resume", "ask"):
        raise BadRequestError("Resume and ask have no dry run.")
    options = body.given()
    del options["dry_run"]
    request = ActionRequest(call.user, **options)
    await call.guard.outside.prepare_for(holder_id, action, request)
    if body.dry_run:
        return await call.guard.dispatcher.dry_run(holder_id, action, request)
    return await call.guard.dispatcher.act(holder_id, action, request)


async def get_kernel(call: Call, kernel_id: str) -> KernelStatus:
    """Return a kernel's start warning, latest diagnosis and GPU choice."""
    return await answers.kernel_status(call.guard, kernel_id)


async def change_kernel(call: Call, kernel_id: str, body: KernelChange) -> KernelStatus:
    """Change the choices of a kernel's notebook. They survive restarts and renames."""
    return await answers.change_kernel(call.guard, kernel_id, body.given())


async def wait_for_room(call: Call, kernel_id: str, body: WaitRequest) -> KernelStatus:
    """Hold the kernel's next cell, from any client, until that much is reserved for it.

    It answers at once. A second request changes the size, and keeps its place in the queue.
    """
    return await answers.wait(call.guard, kernel_id, **body.given())


async def stop_waiting(call: Call, kernel_id: str) -> KernelStatus:
    """End the wait. The cell that is held, and those behind it, do not run."""
    return await answers.stop_waiting(call.guard, kernel_id)


async def run_parked(call: Call, kernel_id: str, body: Body) -> KernelStatus:
    """Run the cell that waits, while the kernel's tensors stay parked in host RAM."""
    return await answers.run_parked(call.guard, kernel_id)


async def explain_output(call: Call, kernel_id: str, body: CellOutput) -> OutputDiagnosis:
    """Explain what a cell that has just finished raised or printed."""
    cell = Cell(body.source, body.execution_count)
    return OutputDiagnosis(await answers.explain_output(call.guard, kernel_id, body.text, cell))


async def get_doctor(call: Call) -> DoctorReport:
    """Check the machine, or one kernel's environment, and change nothing."""
    kernel_id = call.query.get("kernel_id", [b""])[-1].decode(errors="replace")
    return await answers.doctor(call.guard, kernel_id)


async def get_preferences(call: Call) -> EffectivePreferences:
    """Return the user's choices for all notebooks, and the server's version."""
    return await call.guard.effective_preferences()


async def change_preferences(call: Call, body: PreferencesChange) -> EffectivePreferences:
    """Change the user's choices, where the server's settings leave them to the user."""
    return await call.guard.change_preferences(body.given())


async def get_scripts(call: Call) -> ScriptTurns:
    """Return what `jupyter gpu-guard run` needs to have its command take turns here."""
    await call.guard.effective_preferences()  # Another server may have changed them.
    return ScriptTurns(call.guard.script_socket())


async def get_journal(call: Call) -> Journal:
    """Return the latest 200 actions and idle notices."""
    return Journal(list(call.guard.journal.entries))


async def get_log(call: Call) -> Log:
    """Return the latest 500 actions and decisions of the scheduler, in plain words."""
    return Log(await in_thread(partial(call.guard.user_log.entries, _LOG_LENGTH)))


_STATE_QUERY = {"background": "If present, accept older figures rather than wake a laptop's GPU."}

ROUTES = (
    Route("get", "state", get_state, (304,), _STATE_QUERY),
    Route("get", "history", get_history),
    Route("get", "holders/{holder_id}", get_holder, (404,)),
    Route("post", "holders/{holder_id}/{action}", act, (400, 404, 409)),
    Route("get", "kernels/{kernel_id}", get_kernel, (404,)),
    Route("patch", "kernels/{kernel_id}", change_kernel, (400, 404, 409)),
    Route("post", "kernels/{kernel_id}/wait", wait_for_room, (400, 404, 409)),
    Route("delete", "kernels/{kernel_id}/wait", stop_waiting, (404,)),
    Route("post", "kernels/{kernel_id}/run-parked", run_parked, (400, 404, 409)),
    Route("post", "kernels/{kernel_id}/output", explain_output, (400, 404)),
    Route("get", "doctor", get_doctor, (404,), {"kernel_id": "The kernel to check."}),
    Route("get", "preferences", get_preferences),
    Route("patch", "preferences", change_preferences, (400, 409)),
    Route("get", "scripts", get_scripts),
    Route("get", "journal", get_journal),
    Route("get", "log", get_log),
)
