"""A user's server on a Hub: it reports to the service, and acts on the replies."""

from __future__ import annotations

import os
from contextlib import suppress
from datetime import datetime, timezone

from ...concurrency import Tasks, is_set_within
from ...guard import Guard
from ...model import GoneError, RefusedError, State
from ..messages import Neighbour, News, Report
from .inbox import Inbox
from .neighbours import Neighbours
from .report import gpus_of, holdings_of


class HubClient:
    def __init__(self, guard: Guard, neighbours: Neighbours) -> None:
        self._guard = guard
        self._server = os.environ.get("JUPYTERHUB_SERVER_NAME", "")
        self._neighbours = neighbours
        self._connection = neighbours.connection
        self._tasks = Tasks(guard.log)
        self.inbox = Inbox(guard, neighbours.report_now.set)

    def start(self) -> None:
        self._tasks.start(self._keep_reporting())
        self._tasks.start(self.inbox.attend())

    async def stop(self) -> None:
        self._tasks.cancel()
        with suppress(RefusedError, GoneError):
            await self._connection.withdraw(self._server)
        self._connection.close()

    async def _keep_reporting(self) -> None:
        log, failing = self._guard.log, False
        while True:
            self._neighbours.report_now.clear()
            try:
                await self._report()
            except Exception as error:  # Whatever the service does, the next report is sent.
                self._know((), self._neighbours.budget_bytes)
                if not failing:
                    log.warning("Cannot report GPU use to the Hub, and will retry. %s", error)
                failing = True
            else:
                if failing:
                    log.info("Reporting GPU use to the Hub again.")
                failing = False
            await is_set_within(
                self._neighbours.report_now, self._guard.settings.hub_report_interval
            )

    async def _report(self) -> None:
        for request_id, answer in list(self.inbox.undelivered.items()):
            with suppress(RefusedError):  # It is sent again with the next report.
                with suppress(GoneError):
                    await self._connection.answer(request_id, answer)
                del self.inbox.undelivered[request_id]
        self._receive(await self._connection.report(await self._compose()))

    async def _compose(self) -> Report:
        guard = self._guard
        # A server without kernels leaves the driver alone, unless a job of its user lives on.
        if guard.has_kernels or (guard.latest and holdings_of(guard.latest)):
            await guard.state(background=True)
        state = guard.latest or State("unavailable")
        now = datetime.now(timezone.utc)
        return Report(
            server=self._server,
            node=guard.settings.hub_node_name,
            interval_seconds=guard.settings.hub_report_interval,
            age_seconds=max(
                (now - (state.stale_since or guard.latest_at or now)).total_seconds(), 0
            ),
            gpus=gpus_of(state),
            holdings=holdings_of(state),
        )

    def _receive(self, news: News) -> None:
        neighbours = news.neighbours
        if self._guard.settings.anonymize_users:
            neighbours = tuple(each.model_copy(update={"user": None}) for each in neighbours)
        self._know(neighbours, news.budget_bytes)
        self.inbox.receive(news)

    def _know(self, neighbours: tuple[Neighbour, ...], budget_bytes: int | None) -> None:
        self._neighbours.known, self._neighbours.budget_bytes = neighbours, budget_bytes
        self._guard.changed()
