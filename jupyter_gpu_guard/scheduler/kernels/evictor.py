"""Says which of a guard's kernels could make room, and evicts them when the scheduler asks.

It checks each kernel again first, so a scheduler that is wrong cannot disturb one that works.
"""

from __future__ import annotations

import asyncio
import dataclasses
import time
from datetime import datetime, timezone
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ...actions.dispatcher import Dispatcher
from ...actions.request import ActionRequest
from ...allowed import for_automatic_action, ignoring_held_cell, with_actions, with_pin_timeout
from ...attribution.snapshot import Snapshot
from ...kernels.cells import BETWEEN_CELLS_SECONDS
from ...kernels.kernel import Kernel
from ...kernels.launch import Event, Launch
from ...kernels.monitor.monitor import Monitor
from ...kernels.registry import KernelRegistry
from ...model import GoneError, Gpu, Holder, RefusedError, State
from ...preferences import Preferences
from ..client import Client, Pending
from ..core.messages import Evict, Holding, Method, Outcome, Queued
from ..options import ACTIONS, host_bytes_of, methods_of, options_of, why_kept
from ..reports import Describe, holding_of
from ..wording import as_text
from . import model_servers

#: For this long after a cell, a kernel may only seem to be working.
_SETTLING_SECONDS = 3
#: One that does not settle in time, as with a widget that plays, then counts as busy for a while.
_PATIENCE_SECONDS, _RESTLESS_SECONDS = 4, 11
_RETRY_SECONDS = 0.1
#: A script that a cell starts is usually on the GPU by then.
_STARTING_SECONDS = 20
#: Refusals that say nothing about a later try.
_PASSING = ("busy", "in_progress", "stale")


@dataclasses.dataclass
class _History:
    restless_until: float = 0
    resumed_at: datetime | None = None
    #: The cell that it resumed for has not begun.
    is_owed_a_cell: bool = False
    #: The host RAM that it takes, if it was parked by an eviction.
    parked_bytes: int = 0


class Evictor:
    """With turns off, it only releases caches, and only for this guard's own held cells."""

    def __init__(
        self,
        client: Client,
        registry: KernelRegistry,
        monitor: Monitor,
        dispatcher: Dispatcher,
        preferences: Preferences,
    ) -> None:
        #: After this many idle seconds, a pin no longer protects a kernel from a Hub's users.
        self.pin_timeout: float | None = None
        self._registry, self._monitor, self._dispatcher = registry, monitor, dispatcher
        self._preferences = preferences
        self._histories: WeakKeyDictionary[Launch, _History] = WeakKeyDictionary()
        client.evict = self._evict
        client.replied.connect(self._on_reply)
        registry.events.connect(self._on_event)

    @property
    def takes_turns(self) -> bool:
        """Whether turns are on, and a kernel or a model server might have something to give."""
        launches = self._registry.launches()
        is_on = self._preferences.in_force("take_turns")
        # A model server may have loaded since the last reading, however long ago that was.
        may_unload = self._monitor.may_unload
        return is_on and (may_unload or any(one.agent.imported_framework for _, one in launches))

    def parked_bytes(self) -> dict[str, int]:
        """Return the host RAM that each evicted kernel takes, by its holder's id."""
        parked = ((launch, history.parked_bytes) for launch, history in self._histories.items())
        return {launch.id: size for launch, size in parked if size and not launch.ended}

    def starting(self, state: State) -> tuple[Holding, ...]:
        """Return the kernels that hold nothing yet, and whose job has only just begun."""
        recent = time.monotonic() - _STARTING_SECONDS
        return tuple(
            Holding(launch.id, 0, "busy", as_text(launch.root.label), doing="has just begun a cell")
            for _, launch in self._registry.launches()
            if launch.cells.running and launch.cells.job_began_at() > recent
            if not (
                launch.blocked_threads or ((holder := state.holder(launch.id)) and holder.usage)
            )
        )

    def describer(self, snapshot: Snapshot) -> Describe:
        """Return the function that adds the options of this guard's kernels to their holdings."""
        launches = {launch.id: launch for _, launch in self._registry.launches()}

        def describe(holder: Holder, gpu: Gpu) -> Holding:
            if holder.unloads and self._preferences.in_force("take_turns"):
                return model_servers.describe(holder, gpu)
            launch = launches.get(holder.id)
            if launch is None:
                return holding_of(holder, gpu)
            holding = self._own(launch, holder, gpu, snapshot.state)
            # Nobody is denied for a kernel that may yet turn out to be working.
            may_be_busy = holder.id in snapshot.unconfirmed and holding.state == "idle"
            return (
                replace(holding, state="busy") if may_be_busy and not holding.options else holding
            )

        return describe

    def _own(self, launch: Launch, holder: Holder, gpu: Gpu, state: State) -> Holding:
        methods = self._methods(launch, with_pin_timeout(holder, self.pin_timeout), state)
        is_pinned = bool(holder.kernel and holder.kernel.pinned)
        is_next = holder.under_way == "resume" or self._is_about_to_work(launch, state)
        last_used = holder.idle_since or launch.cells.last_used
        moments = filter(None, [last_used, self._history(launch).resumed_at])
        is_on = self._preferences.in_force("take_turns")
        return replace(
            holding_of(holder, gpu),
            state="busy" if is_next else "idle" if methods and not is_pinned else holder.state,
            last_used=max((moment.timestamp() for moment in moments), default=0),
            options=options_of(holder, gpu, methods),
            is_pinned=is_pinned,
            why_kept=as_text(why_kept(for_automatic_action(holder))) if is_on else "",
            is_own=True,
            is_evicting=holder.under_way in ("release", "park"),
        )

    def _methods(self, launch: Launch, holder: Holder, state: State) -> list[Method]:
        """Return the methods by which a kernel would be evicted, now or once it has settled."""
        if not self._preferences.in_force("take_turns"):
            return methods_of(holder, ["release"])
        has_just_ended = (
            not launch.cells.running and self._unused_seconds(launch) < _SETTLING_SECONDS
        )
        is_settling = holder.state == "busy" and has_just_ended
        if not (holder.state == "idle" or is_settling) or self._is_about_to_work(launch, state):
            return []
        settled = dataclasses.replace(
            for_automatic_action(ignoring_held_cell(holder)), state="idle"
        )
        return methods_of(with_actions(settled, current=state.status == "ok"), ["release", "park"])

    async def _evict(self, evict: Evict) -> Outcome:
        if evict.method == "unload" and self._preferences.in_force("take_turns"):
            return await model_servers.unload(self._dispatcher, evict)
        launches = (launch for _, launch in self._registry.launches())
        if not (launch := next((one for one in launches if one.id == evict.holder.id), None)):
            return "refused"
        deadline, snapshot = time.monotonic() + _PATIENCE_SECONDS, self._monitor.latest
        while snapshot and time.monotonic() < deadline:
            if outcome := await self._try(launch, evict, snapshot.state):
                return outcome
            await asyncio.sleep(_RETRY_SECONDS)
            snapshot = await self._monitor.fresh()
        self._history(launch).restless_until = time.monotonic() + _RESTLESS_SECONDS
        return "busy"

    async def _try(self, launch: Launch, evict: Evict, state: State) -> Outcome | None:
        """Evict a kernel if it is ready. ``None`` means that it may be in a moment."""
        pin_timeout = self.pin_timeout if evict.holder.is_pinned else None
        if (holder := state.holder(launch.id)) is None:
            return "refused"
        if evict.method not in self._methods(launch, with_pin_timeout(holder, pin_timeout), state):
            return "busy"
        is_between_cells = self._unused_seconds(launch) <= BETWEEN_CELLS_SECONDS
        if holder.state != "idle" or (is_between_cells and evict.method != "release"):
            return None
        action, method = ACTIONS[evict.method]
        request = ActionRequest(
            evict.other_user or evict.for_label or "another notebook of yours",
            "turn" if self._preferences.in_force("take_turns") else "cell",
            caches_only=True,
            method=method,
            idle_since=holder.idle_since,
            other_user=bool(evict.other_user),
            pin_timeout=pin_timeout,
        )
        try:
            await self._dispatcher.act(launch.id, action, request)
        except GoneError:
            return "refused"
        except RefusedError as refusal:
            return None if refusal.reason in _PASSING else "refused"
        if launch.park.is_off_gpu:
            self._history(launch).parked_bytes = host_bytes_of(holder, evict.method)
        return "done"

    def _is_about_to_work(self, launch: Launch, state: State) -> bool:
        history = self._history(launch)
        is_granted = any(reserved.holder_id == launch.id for reserved in state.reserved)
        return history.is_owed_a_cell or is_granted or time.monotonic() < history.restless_until

    def _unused_seconds(self, launch: Launch) -> float:
        moments = filter(None, [launch.cells.last_used, self._history(launch).resumed_at])
        used = max(moments, default=None)
        return (datetime.now(timezone.utc) - used).total_seconds() if used else _SETTLING_SECONDS

    def _history(self, launch: Launch) -> _History:
        return self._histories.setdefault(launch, _History())

    def _on_reply(self, pending: Pending) -> None:
        """Stop sparing a kernel that has resumed, if its cell has to wait for more room."""
        request, reply = pending.request, pending.reply
        if request.kind in ("cell", "peak") and request.ready and isinstance(reply, Queued):
            for launch, history in self._histories.items():
                if launch.id == request.holder and reply.reason != "reading":
                    history.is_owed_a_cell = False

    def _on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        history = self._history(launch)
        if event == "cell_entered":
            history.restless_until = 0
        elif event in ("gate_passed", "gate_left"):
            history.is_owed_a_cell = False
        elif event == "park_changed" and launch.park.phase == "resuming":
            history.is_owed_a_cell = launch.cells.held
        elif event == "park_changed" and launch.park.phase == "running":
            history.resumed_at, history.parked_bytes = datetime.now(timezone.utc), 0
