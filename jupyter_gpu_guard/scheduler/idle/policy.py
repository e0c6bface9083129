"""Carries out the idle policy, whether or not a browser is open."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import Literal

from ...actions.dispatcher import Dispatcher
from ...actions.journal import Journal
from ...actions.request import ActionRequest
from ...allowed import as_if_consented, for_automatic_action, why_not_parked
from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks
from ...kernels.monitor.monitor import Monitor
from ...model import Action, GoneError, Holder, IdlePolicy, Outcome, RefusedError, State
from ...settings import GpuGuardSettings
from ...units import format_bytes, format_duration
from ..bulk import evict_all
from ..thresholds import Thresholds
from .rules import IdleRules, IdleStretch, follow_stretches, overdue

#: Refusals that say nothing about a later try.
_PASSING = ("stale", "in_progress", "busy")
_RETRY_SECONDS = 5
_ACTOR = "the idle policy"
_DONE = {"release": "released", "park": "parked", "shutdown": "shut down"}


class IdlePolicyRunner:
    """Looks for overdue kernels in each reading, and takes the step that is due for each."""

    def __init__(
        self,
        monitor: Monitor,
        dispatcher: Dispatcher,
        journal: Journal,
        settings: GpuGuardSettings,
        thresholds: Thresholds,
        tasks: Tasks,
    ) -> None:
        self._dispatcher = dispatcher
        self._journal = journal
        self._settings = settings
        self._tasks = tasks
        short = thresholds if settings.idle_only_when_short else None
        self._rules = IdleRules(
            settings.idle_timeout,
            settings.idle_min_bytes,
            short,
            settings.idle_grace,
            settings.idle_dry_run,
            settings.idle_action == "release",
        )
        self._stretches: dict[str, IdleStretch] = {}
        #: What has been tried for other users, once for each stretch in which a kernel is idle.
        self._tried: set[tuple[str, datetime | None, Action]] = set()
        monitor.readings.connect(self.on_reading)

    def describe(self, state: State | None) -> IdlePolicy | None:
        settings = self._settings
        if not settings.idle_timeout:
            return None
        holders = state.holders if state else ()
        return IdlePolicy(
            timeout_seconds=settings.idle_timeout,
            action=settings.idle_action,
            dry_run=settings.idle_dry_run,
            needs_consent=any(map(self._lacks_consent, holders)),
        )

    def on_reading(self, snapshot: Snapshot) -> None:
        if not self._rules.timeout_seconds or snapshot.state.status != "ok":
            return
        now = datetime.now(timezone.utc)
        self._stretches = follow_stretches(self._stretches, snapshot.state, self._rules, now)
        for holder in snapshot.state.holders:
            stretch = self._stretches.get(holder.id)
            if stretch and not (stretch.over or holder.under_way):
                self._step(holder, stretch, now)

    async def answer_for_owner(
        self, state: State, gpus: Collection[str], asker: str
    ) -> tuple[Literal["release", "park"], Outcome] | None:
        """Release, or with consent park, the overdue kernels of an owner who has no tab open."""
        if not self._settings.idle_answers_requests or self._settings.idle_dry_run:
            return None
        holders = overdue(state, self._rules, datetime.now(timezone.utc))
        self._tried = {one for one in self._tried if any(h.id == one[0] for h in holders)}
        steps: list[tuple[Holder, Action]] = []
        for holder in (holder for holder in holders if any(map(holder.is_on, gpus))):
            action: Action = "park" if self._action_for(holder) == "park" else "release"
            if (holder.id, holder.idle_since, action) not in self._tried:
                self._tried.add((holder.id, holder.idle_since, action))
                steps.append((holder, action))
        with suppress(RefusedError):
            request = ActionRequest(asker, "hub_request")
            outcome = await evict_all(self._dispatcher, steps, request)
            if freed := outcome.freed_bytes:
                parks = any(action == "park" for _, action in steps)
                done = Outcome(freed, f"The idle policy freed {format_bytes(freed)}.")
                return "park" if parks else "release", done
        return None

    def _step(self, holder: Holder, stretch: IdleStretch, now: datetime) -> None:
        assert holder.idle_since
        action, grace = self._action_for(holder), self._settings.idle_grace
        request = ActionRequest(
            _ACTOR, "idle_policy", caches_only=True, idle_since=holder.idle_since
        )
        idle_for = format_duration((now - holder.idle_since).total_seconds())
        facts = f"{holder.label} has held {format_bytes(holder.bytes)} idle for {idle_for}."
        note = partial(self._journal.record, action or "notify")

        step = stretch.advance(action, self._rules, now)
        if step == "dry_run":
            plan = f"It would be {_DONE[action]}." if action else "Its owner would be told."
            note("dry_run", holder, request, Outcome(None, f"{facts} {plan}"))
        elif step == "tell":
            note("notice", holder, request, Outcome(None, f"{facts}{self._why_only_told(holder)}"))
        elif step == "notice" and action:
            plan = (
                f"It will be {_DONE[action]} in {format_duration(grace)} unless it is used or kept."
            )
            loss = " Its variables and its jobs would be lost." if action == "shutdown" else ""
            note("notice", holder, request, Outcome(None, f"{facts} {plan}{loss}"))
        elif step == "act" and action:
            self._tasks.start(self._act(holder, action, request, stretch))

    async def _act(
        self, holder: Holder, action: Action, request: ActionRequest, stretch: IdleStretch
    ) -> None:
        with suppress(GoneError):
            try:
                await self._dispatcher.act(holder.id, action, request)
            except RefusedError as refusal:
                await asyncio.sleep(_RETRY_SECONDS)
                stretch.over = refusal.reason not in _PASSING

    def _action_for(self, holder: Holder) -> Action | None:
        """Return what the policy may do to the holder. ``None`` means to notify only."""
        allowed = for_automatic_action(holder).actions
        return next((one for one in allowed if one == self._settings.idle_action), None)

    def _lacks_consent(self, holder: Holder) -> bool:
        """Return whether the policy would park it, if only the driver's parking had consent."""
        if self._settings.idle_action != "park" or self._action_for(holder):
            return False
        return "park" in as_if_consented(for_automatic_action(holder)).actions

    def _why_only_told(self, holder: Holder) -> str:
        kernel = (
            for_automatic_action(holder).kernel if self._settings.idle_action == "park" else None
        )
        refusal = kernel and why_not_parked(kernel, None)
        return f" It was not parked. {refusal[1]}" if refusal else ""
