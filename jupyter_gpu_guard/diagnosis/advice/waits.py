"""Shows the scheduler's queue: in the state, and as each kernel's wait."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone

from ...allowed import for_automatic_action, with_actions
from ...attribution.snapshot import Snapshot
from ...kernels.kernel import Kernel
from ...kernels.launch import Event, Launch
from ...kernels.monitor.monitor import Monitor
from ...kernels.registry import KernelRegistry
from ...model import Finding, Holder, KernelWait, Remedy, Reservation, State, WaitKind, gist
from ...preferences import Preferences
from ...scheduler.client import Client, Pending
from ...scheduler.core.messages import HOPELESS, PASSING, Grant, Queued, Reply, Request
from ...scheduler.kernels.held_cells import HeldCells
from ...scheduler.kernels.resumes import may_resume_blind, restore_request
from ...scheduler.options import why_kept
from ...scheduler.reports import predict
from ...scheduler.wording import needs_a_person
from ..waiting import as_finding, as_waiter

_NO_ROOM_AND_NO_READING = (
    "There is no room for its tensors, and its GPU cannot be read to say who has the memory. "
    "It keeps trying to resume."
)
_WAIT_KINDS: dict[str, WaitKind] = {"cell": "cell", "peak": "cell", "restore": "restore"}


def with_turns(preferences: Preferences, snapshot: Snapshot) -> State:
    """Return the state with whether turns are on, and why any idle kernel does not give way."""
    if not preferences.in_force("take_turns"):
        return snapshot.state

    def explain(holder: Holder) -> Holder:
        if holder.kernel and holder.usage and (why := why_kept(for_automatic_action(holder))):
            return replace(holder, kernel=replace(holder.kernel, why_kept=why))
        return holder

    holders = tuple(map(explain, snapshot.state.holders))
    return replace(snapshot.state, holders=holders, takes_turns=True)


def with_queue(client: Client, registry: KernelRegistry, snapshot: Snapshot) -> State:
    """Return the state with who waits, what is reserved, and which kernels could not resume."""
    state, status = snapshot.state, client.status
    parked = {one.id: one for _, one in registry.launches() if one.park.phase == "parked"}
    if not (status.waiting or status.reserved or parked):
        return state
    reserved = tuple(
        Reservation(request.label, gpu, size, request.holder)
        for request in status.reserved
        for gpu, size in request.sizes.items()
    )
    state = replace(state, reserved=reserved)
    waiting = [pair for pair in status.waiting if _is_kept_waiting(*pair)]
    if state.status == "ok" and any(needs_a_person(queued) for _, queued in waiting):
        # Remedies go by the actions, which are otherwise worked out after the last view.
        current = (with_actions(holder) if holder.kernel else holder for holder in state.holders)
        state = replace(state, holders=tuple(current))
    state = replace(state, waiting=tuple(as_waiter(*pair, status, state) for pair in waiting))
    holders = (
        _with_resume_refusal(holder, parked[holder.id], client, state)
        if holder.id in parked
        else holder
        for holder in state.holders
    )
    return replace(state, holders=tuple(holders))


class Waits:
    """Describes each kernel's wait, and announces it when it changes."""

    def __init__(
        self,
        client: Client,
        held_cells: HeldCells,
        registry: KernelRegistry,
        monitor: Monitor,
        announce: Callable[[str], None],
    ) -> None:
        self._client, self._held_cells = client, held_cells
        self._registry, self._monitor, self._announce = registry, monitor, announce
        self._announced: dict[str, object] = {}
        client.replied.connect(lambda _: self._announce_news())
        monitor.readings.connect(lambda _: self._announce_news())
        registry.events.connect(self._on_event)

    def describe(self, kernel: Kernel) -> tuple[KernelWait | None, Finding | None]:
        """Return a kernel's wait, and what is in its way if a person could help."""
        launch, snapshot = kernel.launch, self._monitor.latest
        if not (launch and snapshot):
            return None, None
        if launch.park.phase == "lost":
            restart = Remedy("restart", f"Restart {kernel.label}", launch.id)
            lost = Finding("driver_broken", launch.park.trouble or "", remedies=(restart,))
            return None, lost if launch.cells.held else None
        if (pending := self._request_of(launch)) is None:
            return None, None
        request, state, status = pending.request, snapshot.state, self._client.status
        tries_blind = request.kind == "restore" and may_resume_blind(self._client, launch, state)
        queued = None if tries_blind else _obstacle(request, pending.reply)
        if request.kind == "peak" and queued is None:
            return None, None  # Nobody has asked for this wait, and it is about to end.
        held, cells, park = self._held_cells.by_launch.get(launch), launch.cells, launch.park
        is_mid_cell = request.kind not in _WAIT_KINDS and cells.has_entered
        waiter = as_waiter(request, queued, status, state) if queued else None
        wait = KernelWait(
            kind=_WAIT_KINDS.get(request.kind, "allocation"),
            needed_bytes=sum(pending.asked_for.values()),
            summary=waiter.summary if waiter else None,
            granted=isinstance(pending.reply, Grant),
            holds=request.kind != "cell" or held is None or held.holds,
            cell_waits=cells.held,
            may_run_parked=cells.held and park.is_off_gpu and not park.is_parked_by_driver,
            cell_id=_waiting_cell_id(launch),
            source=cells.last_source if is_mid_cell else None,
            remedies=waiter.remedies if waiter else (),
            runs_if_stopped=bool(waiter and waiter.runs_if_stopped),
        )
        if queued is None:
            has_tried_in_vain = tries_blind and not request.ready
            trouble = park.trouble or (_NO_ROOM_AND_NO_READING if has_tried_in_vain else None)
            return wait, Finding("driver_broken", trouble) if trouble else None
        if _is_routine(request, queued):
            return wait, None
        return wait, as_finding(request, queued, status, state, datetime.now(timezone.utc))

    def _request_of(self, launch: Launch) -> Pending | None:
        held = self._held_cells.by_launch.get(launch)
        if pending := self._client.find(launch.id, "restore", "allocation"):
            return pending
        if held and not held.used:
            return held.pending
        other = (
            self._client.find(launch.id, "estimate", "growth") if launch.blocked_threads else None
        )
        return other if other and _obstacle(other.request, other.reply) else None

    def _on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        if event.startswith(("gate_", "park_")):
            self._announce(kernel.id)

    def _announce_news(self) -> None:
        before, self._announced = self._announced, {}
        waiting = {pending.request.holder for pending in self._client.requests.values()}
        for kernel, launch in self._registry.launches() if waiting else ():
            if launch.id in waiting:
                wait, obstacle = self.describe(kernel)
                self._announced[kernel.id] = wait, gist(obstacle)
        for key in before.keys() | self._announced.keys():
            if before.get(key) != self._announced.get(key):
                self._announce(key)


def _waiting_cell_id(launch: Launch) -> str | None:
    """Return the id of the cell that waits before its start, at the gate or just behind it."""
    if launch.cells.held or launch.cells.has_entered:
        return launch.cells.held_cell_id
    cell_id = launch.said.get("room_wanted", {}).get("cell_id")
    return cell_id if isinstance(cell_id, str) and launch.cells.running else None


def _is_routine(request: Request, queued: Queued) -> bool:
    """Return whether a wait leaves nothing for a person to do, and so takes only one line."""
    if request.kind in ("estimate", "growth"):
        return True
    is_passing = request.kind == "peak" and queued.reason in PASSING
    return is_passing or queued.reason in ("reading", "evicting", "growth")


def _obstacle(request: Request, reply: Reply | None) -> Queued | None:
    return reply if isinstance(reply, Queued) and _is_kept_waiting(request, reply) else None


def _is_kept_waiting(request: Request, queued: Queued) -> bool:
    """Return whether something is in its way, and it does not merely wait to be looked at."""
    if request.kind == "share":
        return False
    if request.kind == "estimate":
        return queued.reason in PASSING and queued.reason != "reading"
    return queued.reason != "not_ready" and bool(queued.reason != "reading" or queued.shortfall)


def _with_resume_refusal(holder: Holder, launch: Launch, client: Client, state: State) -> Holder:
    pending, request = client.find(launch.id, "restore"), restore_request(launch, state)
    is_granted = pending is not None and isinstance(pending.reply, Grant)
    if holder.kernel is None or is_granted or may_resume_blind(client, launch, state):
        return holder
    if pending:
        request = restore_request(launch, state, since=pending.request.since)
    if (queued := predict(state, client.status, request)) is None:
        return holder
    if pending is None:
        request = restore_request(launch, state, ready=False)
    elif isinstance(pending.reply, Queued) and pending.reply.reason in HOPELESS:
        queued = pending.reply  # Only the scheduler knows that nobody will give way.
    why = as_finding(request, queued, client.status, state, datetime.now(timezone.utc)).summary
    return replace(holder, note=why, kernel=replace(holder.kernel, resume_refusal=why))
