"""When the idle policy steps in. Nothing here reads a clock."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..model import Action, Holder, State
from .warning import Thresholds

Step = Literal["dry_run", "tell", "notice", "act"]


@dataclass(frozen=True)
class IdleRules:
    timeout_seconds: float
    least_bytes: int
    #: If given, only kernels on a GPU that is short by this measure are touched.
    only_when_short: Thresholds | None = None
    grace_seconds: float = 0
    dry_run: bool = False


@dataclass
class Spell:
    """One unbroken stretch in which a kernel is overdue."""

    idle_since: datetime | None
    noticed_at: datetime | None = None
    #: The owner has been told, where nothing more is allowed for now.
    told: bool = False
    handling: bool = False
    over: bool = False

    def advance(self, action: Action | None, rules: IdleRules, now: datetime) -> Step | None:
        """The step that is due, which then counts as taken. With no action, only tell."""
        if self.over:
            return None
        if rules.dry_run:
            self.over = True
            return "dry_run"
        if action is None:
            told, self.told = self.told, True
            return None if told else "tell"
        if action != "release" and self.noticed_at is None:
            self.noticed_at = now
            return "notice"
        if self.noticed_at and (now - self.noticed_at).total_seconds() < rules.grace_seconds:
            return None
        self.over = True
        return "act"


def follow_spells(
    known: Mapping[str, Spell], state: State, rules: IdleRules, now: datetime
) -> dict[str, Spell]:
    """The spell of each overdue holder, by its id. Any use of a kernel ends its spell."""
    spells = {}
    for holder in state.holders:
        if is_overdue(state, holder, rules, now):
            spell = known.get(holder.id)
            if spell is None or spell.idle_since != holder.idle_since:
                spell = Spell(holder.idle_since)
            spells[holder.id] = spell
    return spells


def is_overdue(state: State, holder: Holder, rules: IdleRules, now: datetime) -> bool:
    """Whether this is a kernel that has held memory idle for the whole timeout."""
    if state.status != "ok" or not rules.timeout_seconds:
        return False
    if holder.kernel is None or holder.kernel.pinned:
        return False
    if holder.state != "idle" or holder.idle_since is None or holder.bytes is None:
        return False
    if (short := rules.only_when_short) and not any(
        short.is_short(gpu) for gpu in state.gpus if holder.is_on(gpu.uuid)
    ):
        return False
    idle_for = (now - holder.idle_since).total_seconds()
    return holder.bytes >= rules.least_bytes and idle_for >= rules.timeout_seconds
