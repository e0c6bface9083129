"""One reading of the machine, with its memory attributed."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

from ..allowed import with_actions
from ..model import Finding, Holder, Job, State
from .ledger import Account, jobs_of
from .processes import Process


@dataclass(frozen=True)
class Snapshot:
    """A state, and the processes behind it, which only actions need."""

    state: State
    at: datetime
    accounts: Mapping[str, Account] = field(default_factory=dict)
    members: Mapping[str, Sequence[Process]] = field(default_factory=dict)
    wddm: bool = False
    #: When the driver was asked, on the monotonic clock.
    clock: float = -math.inf
    #: The ids of the kernels that run no cell, and listen on a port of their own.
    serving: Collection[str] = ()
    #: The ids of the scrutinized holders that are busy, and may well be idle in a moment.
    settling: Collection[str] = ()
    #: The ids of the holders that are busy only with light ticking, which may never end.
    ticking: Collection[str] = ()
    #: The ids of the holders whose idle or busy state may be out of date, as just after a cell.
    #: A reading ``SHORTEST_SAMPLE_SECONDS`` later would tell. A slow reading lists none.
    unconfirmed: frozenset[str] = frozenset()

    @property
    def awaits_first_answer(self) -> bool:
        """Whether there are no figures because the driver has not answered yet."""
        problem = self.state.problem
        return not self.state.gpus and problem is not None and problem.cause == "driver_hung"

    @property
    def is_linux(self) -> bool:
        """Whether this is Linux proper. Under WSL2, Windows manages the GPU."""
        return sys.platform == "linux" and not self.wddm

    def held_under(self, pid: int, gpu: str) -> int:
        """Return what a process and its descendants have on a GPU."""
        return sum(
            size or 0
            for account in self.accounts.values()
            for process, size in account.entries.get(gpu, {}).items()
            if any(ancestor.pid == pid for ancestor in process.lineage())
        )

    def sizes(self, holder_id: str) -> dict[Process, int | None]:
        """Return what each of a holder's processes has on all GPUs together."""
        sizes: dict[Process, int | None] = {}
        account = self.accounts.get(holder_id)
        for entries in account.entries.values() if account else ():
            for process, size in entries.items():
                sizes[process] = None if size is None else size + (sizes.get(process) or 0)
        return sizes

    def member(self, holder_id: str, pid: int | None) -> Process | None:
        """Return the holder's process with that PID, if it has one."""
        return next((each for each in self.members.get(holder_id, ()) if each.pid == pid), None)

    def jobs(self, holder_id: str, processes: Iterable[Process]) -> tuple[Job, ...]:
        """Describe some of a holder's processes as jobs, largest first."""
        account = self.accounts.get(holder_id)
        return jobs_of(processes, account.entries if account else {})


def as_stale(last_good: Snapshot | None, problem: Finding | None) -> Snapshot:
    """Return what to show without a new reading: the last figures marked as old, or nothing."""
    if last_good is None or not last_good.state.gpus:
        return Snapshot(State("unavailable", problem=problem), datetime.now(timezone.utc))
    holders = tuple(with_actions(holder, current=False) for holder in last_good.state.holders)
    since = last_good.state.stale_since or last_good.at
    old = replace(
        last_good.state, status="stale", stale_since=since, problem=problem, holders=holders
    )
    return replace(last_good, state=old, unconfirmed=frozenset())


def biggest_first(holders: Sequence[Holder]) -> tuple[Holder, ...]:
    """Sort holders as they are shown."""
    return tuple(sorted(holders, key=lambda holder: (-(holder.bytes or 0), holder.id)))
