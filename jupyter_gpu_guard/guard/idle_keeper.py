"""Carries out the idle policy, whether or not a browser is open."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import psutil

from ..actions.dispatcher import Dispatcher
from ..actions.journal import Journal
from ..actions.request import ActionRequest
from ..attribution.processes import HUB_USER_VARIABLE, Process
from ..attribution.survey import Snapshot
from ..concurrency import Tasks, in_thread
from ..kernels.registry import KernelRegistry
from ..model import Action, GoneError, Holder, Outcome, RefusedError
from ..policy.idle import IdleRules, Spell, follow_spells, is_overdue
from ..policy.warning import Thresholds
from ..preferences import Preferences
from ..settings import GpuGuardSettings
from ..units import format_bytes, format_duration

_ACTOR = "the idle policy"
_DONE = {"release": "released", "park": "parked", "shutdown": "shut down"}


class IdleKeeper:
    def __init__(
        self,
        registry: KernelRegistry,
        dispatcher: Dispatcher,
        journal: Journal,
        preferences: Preferences,
        settings: GpuGuardSettings,
        thresholds: Thresholds,
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._dispatcher = dispatcher
        self._journal = journal
        self._preferences = preferences
        self._settings = settings
        self._tasks = tasks
        short = thresholds if settings.idle_only_when_short else None
        self._rules = IdleRules(
            settings.idle_timeout,
            settings.idle_min_bytes,
            short,
            settings.idle_grace,
            settings.idle_dry_run,
        )
        self._spells: dict[str, Spell] = {}

    def describe(self) -> dict[str, Any] | None:
        settings = self._settings
        if not settings.idle_timeout:
            return None
        may_park = settings.allow_park is not False
        return {
            "timeout_seconds": settings.idle_timeout,
            "action": settings.idle_action,
            "dry_run": settings.idle_dry_run,
            "needs_consent": settings.idle_action == "park" and may_park and not self._may_park(),
        }

    def on_reading(self, snapshot: Snapshot) -> None:
        if not self._rules.timeout_seconds or snapshot.state.status != "ok":
            return
        self._spells = follow_spells(self._spells, snapshot.state, self._rules, datetime.now(UTC))
        for holder in snapshot.state.holders:
            spell = self._spells.get(holder.id)
            if spell and not (spell.handling or spell.over or holder.progress):
                spell.handling = True
                self._tasks.start(self._handle(snapshot, holder, spell))

    async def answer_for_owner(
        self, snapshot: Snapshot, gpus: Collection[str], asker: str
    ) -> tuple[Literal["release", "park"], Outcome] | None:
        """Release, or with consent park, the overdue kernels of an owner who has no tab open."""
        settings = self._settings
        present = any(kernel.connections for kernel in self._registry.kernels.values())
        if not settings.idle_answers_requests or settings.idle_dry_run or present:
            return None
        outcomes: list[tuple[Literal["release", "park"], Outcome]] = []
        for holder in self._overdue(snapshot):
            if any(map(holder.is_on, gpus)) and not await self._is_serving(snapshot, holder):
                action: Literal["release", "park"]
                action = "park" if self._action_for(holder) == "park" else "release"
                request = ActionRequest(
                    asker, "hub_request", caches_only=True, idle_since=holder.idle_since
                )
                with suppress(RefusedError, GoneError):
                    outcomes.append(
                        (action, await self._dispatcher.act(holder.id, action, request))
                    )
        if not (freed := sum(outcome.freed_bytes or 0 for _, outcome in outcomes)):
            return None
        answer = min(action for action, _ in outcomes)  # "park" if any was parked.
        return answer, Outcome(freed, f"The idle policy freed {format_bytes(freed)}.")

    def _overdue(self, snapshot: Snapshot) -> list[Holder]:
        state, now = snapshot.state, datetime.now(UTC)
        return [holder for holder in state.holders if is_overdue(state, holder, self._rules, now)]

    async def _handle(self, snapshot: Snapshot, holder: Holder, spell: Spell) -> None:
        try:
            if await self._is_serving(snapshot, holder):
                spell.noticed_at = None
            else:
                await self._step(holder, spell, datetime.now(UTC))
        finally:
            spell.handling = False

    async def _step(self, holder: Holder, spell: Spell, now: datetime) -> None:
        assert holder.idle_since
        action, grace = self._action_for(holder), self._settings.idle_grace
        request = ActionRequest(
            _ACTOR, "idle_policy", caches_only=True, idle_since=holder.idle_since
        )
        idle_for = format_duration((now - holder.idle_since).total_seconds())
        facts = f"{holder.label} has held {format_bytes(holder.bytes)} idle for {idle_for}."
        note = partial(self._journal.record, action or "notify")

        step = spell.advance(action, self._rules, now)
        if step == "dry_run":
            plan = f"It would be {_DONE[action]}." if action else "Its owner would be told."
            note("dry_run", holder, request, Outcome(None, f"{facts} {plan}"))
        elif step == "tell":
            note("notice", holder, request, Outcome(None, facts))
        elif step == "notice" and action:
            plan = (
                f"It will be {_DONE[action]} in {format_duration(grace)} unless it is used or kept."
            )
            note("notice", holder, request, Outcome(None, f"{facts} {plan}"))
        elif step == "act" and action:
            with suppress(RefusedError, GoneError):
                await self._dispatcher.act(holder.id, action, request)

    def _action_for(self, holder: Holder) -> Action | None:
        """``None`` means to notify only."""
        action = next((one for one in holder.actions if one == self._settings.idle_action), None)
        return None if action == "park" and not self._may_park() else action

    def _may_park(self) -> bool:
        """On one's own machine the settings are the owner's word. On a Hub they are the admin's."""
        if HUB_USER_VARIABLE in os.environ and not self._preferences.chosen("allow_park"):
            return False
        return self._preferences.in_force("allow_park")

    async def _is_serving(self, snapshot: Snapshot, holder: Holder) -> bool:
        kernel = self._registry.kernels.get(holder.kernel_id or "")
        if kernel is None:
            return True
        members = snapshot.members.get(holder.id, ())
        ports = await in_thread(partial(_listening_ports, members))
        # Besides its channels, ipykernel listens on one port for the output of forked children.
        spare = int(kernel.speaks_python and sys.platform != "win32")
        return ports is None or len(ports - set(kernel.manager.ports)) > spare


def _listening_ports(members: Sequence[Process]) -> set[int] | None:
    """``None`` if that cannot be told."""
    ports = set()
    for process in members:
        try:
            connections = handle.net_connections("tcp") if (handle := process.handle()) else ()
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return None
        ports |= {c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN and c.laddr}
    return ports
