"""What the service does for each caller, and what each may learn of the others."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...model import GoneError, RefusedError
from ..messages import Ask, Neighbour, News, Relief, Report, Request
from ..wording import ANONYMOUS
from .ledger import Ledger
from .mailbox import Mailbox
from .overview import Overview, take_overview


@dataclass(frozen=True)
class Exchange:
    ledger: Ledger
    mailbox: Mailbox
    budget_bytes: int | None = None
    anonymize_users: bool = False
    _alias_key: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def report(self, user: str, report: Report) -> News:
        self.ledger.file(user, report)
        shares = defaultdict(list)
        for uuid in dict.fromkeys(gpu.uuid for gpu in report.gpus):
            for other, share in self.ledger.shares_on(uuid).items():
                shares[other].append(share)
        shares.pop(user, None)
        requests = self.mailbox.involving(user)
        return News(
            neighbours=tuple(
                Neighbour(
                    id=self._alias(other),
                    user=None if self.anonymize_users else other,
                    shares=tuple(theirs),
                )
                for other, theirs in shares.items()
            ),
            incoming=tuple(
                self._as_seen_by(user, request)
                for request in requests
                if (request.owner, request.server, request.answer) == (user, report.server, None)
            ),
            outgoing=tuple(
                self._as_seen_by(user, request)
                for request in requests
                if request.asker == user and request.relief is None
            ),
            budget_bytes=self.budget_bytes,
        )

    def ask(self, asker: str, ask: Ask) -> None:
        users = {user for gpu in ask.gpus for user in self.ledger.shares_on(gpu)} - {asker}
        owner = next((user for user in users if self._alias(user) == ask.neighbour), None)
        if owner is None:
            raise GoneError("That user holds nothing there any more.")
        gpus = self._idle_gpus(owner, ask.gpus)
        self.mailbox.send(asker, owner, self.ledger.server_to_ask(owner, gpus), gpus, ask.note)

    def demand(self, admin: str, owner: str, gpu: str, relief: Relief) -> None:
        """Have the owner's server release or park its idle kernels on a GPU."""
        gpus = self._idle_gpus(owner, [gpu])
        self.mailbox.send(admin, owner, self.ledger.server_to_ask(owner, gpus), gpus, relief=relief)

    async def overview(self) -> Overview:
        """In a thread: on a large Hub it takes long enough to hold reports up."""
        return await asyncio.to_thread(take_overview, self.ledger.copy(), self.budget_bytes)

    def expire(self) -> None:
        self.ledger.expire()
        self.mailbox.expire()

    def _idle_gpus(self, owner: str, among: Sequence[str]) -> tuple[str, ...]:
        shares = self.ledger.shares_of(owner).values()
        gpus = tuple(share.gpu for share in shares if share.gpu in among and share.idle_since)
        if not gpus:
            raise RefusedError("busy", "None of that user's memory there is idle now.")
        return gpus

    def _alias(self, user: str) -> str:
        """An id that cannot be traced to the name by trying names."""
        return hashlib.blake2s(user.encode(), key=self._alias_key, digest_size=8).hexdigest()

    def _as_seen_by(self, user: str, request: Request) -> Request:
        hidden = {"server": ""}
        if self.anonymize_users and request.relief is None:
            hidden["owner" if request.asker == user else "asker"] = ANONYMOUS
        return request.model_copy(update=hidden)
