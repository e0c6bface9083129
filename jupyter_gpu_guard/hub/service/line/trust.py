"""How much a user's server may ask of the others, since nothing that it says can be checked.

Making others park, or wait, is a debt. The user pays it by using that much room, which another
user's server has to see too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ....units import NOTICEABLE_BYTES
from ..ledger import Ledger

ALLOWANCE = 5
#: An estimate often goes unused, and must leave enough for the needs that a cell waits for.
KEPT_FROM_ESTIMATES = 2
#: The oldest debt is forgiven this often.
REFILL_SECONDS = 600
_WATCHED_SECONDS = 10


@dataclass
class _Account:
    forgiven_at: float
    charged_at: float = -math.inf
    #: How much use would pay each debt.
    debts: list[float] = field(default_factory=list)
    #: By GPU and user, the least that was seen: by the debtor of itself, by others of all the rest.
    lows: dict[tuple[str, str], int] = field(default_factory=dict)


class Trust:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._accounts: dict[str, _Account] = {}

    def allowance(self, user: str) -> int:
        return ALLOWANCE - (len(self._accounts[user].debts) if user in self._accounts else 0)

    def charge(self, user: str, sizes: dict[str, int], others: Iterable[str]) -> None:
        now, witnesses = self._ledger.clock(), {user, *others}
        account = self._accounts.setdefault(user, _Account(now))
        account.debts.append(max(max(sizes.values()) / 4, NOTICEABLE_BYTES))
        account.lows = {(gpu, w): self._seen(user, w, gpu) for gpu in sizes for w in witnesses}
        account.charged_at = now

    def look_for_use(self, user: str) -> None:
        if (account := self._accounts.get(user)) is None:
            return
        claimed = witnessed = 0
        for (gpu, witness), low in account.lows.items():
            seen = self._seen(user, witness, gpu)
            account.lows[gpu, witness] = min(low, seen)
            if witness == user:
                claimed = max(claimed, seen - low)
            else:
                witnessed = max(witnessed, seen - low)
        account.debts = [debt for debt in account.debts if debt > min(claimed, witnessed)]
        if not account.debts:
            del self._accounts[user]

    def watched(self) -> set[str]:
        """The GPUs that servers should keep reading, to see a recent turn being used."""
        recent = self._ledger.clock() - _WATCHED_SECONDS
        return {
            gpu for one in self._accounts.values() if one.charged_at > recent for gpu, _ in one.lows
        }

    def expire(self) -> None:
        now = self._ledger.clock()
        for user, account in list(self._accounts.items()):
            if now - account.forgiven_at >= REFILL_SECONDS:
                account.debts, account.forgiven_at = account.debts[1:], now
            self.look_for_use(user)

    def _seen(self, debtor: str, witness: str, gpu: str) -> int:
        share = self._ledger.shares_of(witness).get(gpu)
        own = (share and share.bytes) or 0
        return own if witness == debtor else self._ledger.used_as_seen_by(witness, gpu) - own
