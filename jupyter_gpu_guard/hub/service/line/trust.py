"""How much a user's server may ask of the others, since nothing that it says can be checked.

Making others park, or wait, is paid for from an allowance. The user gets it back by using the room,
which another user's server has to see too.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..ledger import Ledger

ALLOWANCE = 5
#: An estimate often goes unused, and must leave enough for the needs that a cell waits for.
KEPT_FROM_ESTIMATES = 2
REFILL_SECONDS = 600
#: For this long a user's needs keep later, smaller ones from going ahead.
PATIENCE_SECONDS = 60
PASSED_OVER_SECONDS = 300
_UNBROKEN_SECONDS = 20
_WATCHED_SECONDS = 10


@dataclass
class _Debt:
    allowance: float
    at: float
    size: int
    #: By GPU and user, the least that was seen: by the debtor of itself, by others of all the rest.
    lows: dict[tuple[str, str], int] = field(default_factory=dict)


class Trust:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._debts: dict[str, _Debt] = {}
        #: How much patience each user has used up, and when they last waited.
        self._waits: dict[str, tuple[float, float]] = {}
        self._passed_over: dict[str, float] = {}

    def allowance(self, user: str) -> float:
        if (debt := self._debts.get(user)) is None:
            return ALLOWANCE
        return min(debt.allowance + (self._ledger.clock() - debt.at) / REFILL_SECONDS, ALLOWANCE)

    def charge(self, user: str, sizes: dict[str, int], others: Iterable[str]) -> None:
        witnesses = {user, *others}
        debt = _Debt(self.allowance(user) - 1, self._ledger.clock(), max(sizes.values()))
        debt.lows = {(gpu, w): self._seen(user, w, gpu) for gpu in sizes for w in witnesses}
        self._debts[user] = debt

    def look_for_use(self, user: str) -> None:
        if (debt := self._debts.get(user)) is None:
            return
        grown = set()
        for (gpu, witness), low in debt.lows.items():
            seen = self._seen(user, witness, gpu)
            debt.lows[gpu, witness] = min(low, seen)
            if seen - low >= debt.size / 4:
                grown.add(witness)
        if user in grown and len(grown) > 1:
            del self._debts[user]
            self._waits.pop(user, None)

    def watched(self) -> set[str]:
        """The GPUs that servers should keep reading, to see a recent turn being used."""
        recent = self._ledger.clock() - _WATCHED_SECONDS
        return {gpu for debt in self._debts.values() if debt.at > recent for gpu, _ in debt.lows}

    def has_patience_with(self, user: str) -> bool:
        """To be asked while the user waits. A new need does not begin the count again."""
        now = self._ledger.clock()
        waited, at = self._waits.get(user, (0, now))
        gap = now - at
        change = gap if gap < _UNBROKEN_SECONDS else -gap * PATIENCE_SECONDS / REFILL_SECONDS
        self._waits[user] = min(max(waited + change, 0), PATIENCE_SECONDS), now
        return waited + change < PATIENCE_SECONDS

    def pass_over(self, user: str) -> None:
        """Its kernels were on offer, and did not give way."""
        self._passed_over[user] = self._ledger.clock() + PASSED_OVER_SECONDS

    def is_passed_over(self, user: str) -> bool:
        return user in self._passed_over

    def expire(self) -> None:
        now = self._ledger.clock()
        for user in list(self._debts):
            self.look_for_use(user)
        self._debts = {u: debt for u, debt in self._debts.items() if self.allowance(u) < ALLOWANCE}
        self._waits = {u: w for u, w in self._waits.items() if now - w[1] < REFILL_SECONDS}
        self._passed_over = {u: until for u, until in self._passed_over.items() if until > now}

    def _seen(self, debtor: str, witness: str, gpu: str) -> int:
        share = self._ledger.shares_of(witness).get(gpu)
        own = (share and share.bytes) or 0
        return own if witness == debtor else self._ledger.used_as_seen_by(witness, gpu) - own
