"""One GPU as a scheduler sees it, put together from its clients' reports."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from functools import cached_property
from operator import attrgetter

from msgspec.structs import replace

from ...units import NOTICEABLE_BYTES
from .choice import Choice, choose
from .messages import LEASE_SECONDS, Holding, Reading, Request
from .planner import Totals
from .policy import Policy
from .state import Connection, SchedulerState

_OPTIONS, _IS_OWN, _IS_EVICTING = map(attrgetter, ("options", "is_own", "is_evicting"))
#: The ids of the holders that are not to be evicted for a request.
Spared = Set[str | None]
#: Holdings, with the client that has reported them.
ByClient = Sequence[tuple[Connection, Sequence[Holding]]]


def eviction_key(holding: Holding, method: str) -> str:
    """Return what names an eviction for as long as its holder is not used."""
    return f"{holding.id} {method} {holding.last_used}"


class Candidates:
    """The holders that some clients would evict from a GPU."""

    def __init__(self, totals: Totals, offered: ByClient) -> None:
        self._totals, self._offered = totals, offered
        self._most: dict[str | None, int] = {}
        for _, holdings in offered:
            for holding in holdings:
                most = 0  # A call of max() for each holder would take twice as long.
                for option in holding.options:
                    most = option.frees if option.frees > most else most
                self._most[holding.id] = most
        self._most_in_all = sum(self._most.values())

    @cached_property
    def connection_of(self) -> dict[str, Connection]:
        """The client that would evict each holder."""
        return {h.id: connection for connection, holdings in self._offered for h in holdings}

    @cached_property
    def _holdings(self) -> dict[str, Holding]:
        """Each of a user's guards offers the same model server, which counts once."""
        return {holding.id: holding for _, holdings in self._offered for holding in holdings}

    def most(self, beside: str | None) -> int:
        """Return what all of them would free, if host RAM were no limit."""
        return self._most_in_all - self._most.get(beside, 0)

    def enough_for(self, shortfall: int, spared: Spared, host_bytes: float) -> list[Choice]:
        """Return the evictions that would free that much, or none."""
        reading = self._totals.reading
        if not reading.exclusive and shortfall > self._most_in_all:
            return []
        others = [holding for holding in self._holdings.values() if holding.id not in spared]
        if reading.exclusive and len(others) < len(self._totals.by_id.keys() - spared):
            return []
        return choose(others, shortfall, exclusive=reading.exclusive, host_bytes=host_bytes)

    def most_of(self, wanted: int, spared: Spared, host_bytes: float) -> list[Choice]:
        """Return the evictions that would free that much, or else about as much of it as can be."""
        while not (choices := self.enough_for(wanted, spared, host_bytes)):
            if (wanted := wanted * 7 // 8) <= NOTICEABLE_BYTES:
                break
        return choices


class Picture:
    """The newest reading of a GPU, with what each client knows of its own kernels there."""

    def __init__(
        self,
        state: SchedulerState,
        policy: Policy,
        readings: Sequence[tuple[Connection, Reading]],
        now: float,
    ) -> None:
        self._state, self._policy, self._now = state, policy, now
        self._readings = readings
        self.poll = max(connection.report.poll for connection, _ in readings)
        self._own: ByClient = [
            (connection, list(filter(_IS_OWN, self._believed(reading, connection))))
            for connection, reading in readings
            if not connection.is_overdue(now)
        ]
        newest = [pair for pair in readings if pair[0].report.poll == self.poll]
        starting = tuple(holding for _, reading in readings for holding in reading.starting)
        merged = policy.agreed(newest)
        if policy.is_shared or len(readings) > 1 or state.busy_until:
            merged = policy.merged(merged, ((c, h) for c, own in self._own for h in own))
        self.totals = Totals(replace(merged, starting=starting))
        self._private: dict[int, Candidates] = {}
        #: Whether any client would evict anybody.
        self.has_options = any(any(map(_OPTIONS, reading.holdings)) for _, reading in readings)
        #: Whether a holder is being released or parked, also by a person.
        self.is_evicting = any(any(map(_IS_EVICTING, own)) for _, own in self._own)

    @classmethod
    def of(
        cls,
        uuid: str,
        seen_by: Sequence[Connection],
        state: SchedulerState,
        policy: Policy,
        now: float,
    ) -> Picture | None:
        """Return the picture of a GPU, unless nobody has read it lately."""
        readings = [
            (connection, reading)
            for connection in seen_by
            if now - connection.reported_at < LEASE_SECONDS
            for reading in connection.report.readings
            if reading.uuid == uuid
        ]
        return cls(state, policy, readings, now) if readings else None

    @cached_property
    def own_holdings(self) -> list[Holding]:
        """The user's holdings, with options only where other users' requests may use them."""
        offered = {
            h.id: h for c, own in self._own if c.report.takes_turns for h in own if h.options
        }
        return [
            replace(holding, options=self._untried(offered[holding.id]).options)
            if holding.id in offered
            else replace(holding, options=())
            for holding in self.totals.reading.holdings
            if not holding.is_other_user
        ]

    @cached_property
    def shared(self) -> Candidates:
        """Those of the clients that take turns."""
        return self._candidates([pair for pair in self._own if pair[0].report.takes_turns])

    def candidates_for(self, connection: Connection) -> list[Candidates]:
        """Return whom a client's request may evict: first by its own options, then the shared."""
        if connection.report.takes_turns:
            return [self.shared]
        if connection.id not in self._private:
            own = [(c, self._believed(r, c)) for c, r in self._readings if c is connection]
            self._private[connection.id] = self._candidates(own)
        return [self._private[connection.id], self.shared]

    def held_by(self, request: Request) -> int:
        """Return what a request's holder, or its command, has there."""
        if holding := self.totals.by_id.get(request.holder):
            return holding.bytes
        return self.totals.reading.taken.get(request.id, 0)

    def _candidates(self, reported: ByClient) -> Candidates:
        offered = []
        for connection, holdings in reported:
            untried = map(self._untried, holdings) if self._state.tried_until else holdings
            offered.append((connection, [h for h in untried if h.options and not h.is_pinned]))
        return Candidates(self.totals, offered)

    def _untried(self, holding: Holding) -> Holding:
        if not (tried := self._state.tried_until):
            return holding
        options = (
            option
            for option in holding.options
            if tried.get(eviction_key(holding, option.method), -math.inf) <= self._now
        )
        return replace(holding, options=tuple(options))

    def _believed(self, reading: Reading, connection: Connection) -> Sequence[Holding]:
        """Return a client's holdings, with those that have just refused an eviction as busy."""
        holdings, busy_until = self._policy.as_planned(reading, connection), self._state.busy_until
        if not busy_until and self._now >= connection.distrusted_until:
            return holdings
        return [
            replace(holding, state="busy", options=(), is_evicting=False)
            if self._now < max(busy_until.get(holding.id, 0), connection.distrusted_until)
            else holding
            for holding in holdings
        ]
