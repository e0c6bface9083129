"""Reads the GPUs when the scheduler wants that, and reports each reading."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ...actions.dispatcher import Dispatcher
from ...attribution.activity import SHORTEST_SAMPLE_SECONDS
from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks, in_thread, is_set_within
from ...kernels.monitor.monitor import Monitor
from ..client import Client, Pending
from ..core.messages import Status
from ..reports import read_host_ram, report_of
from .evictor import Evictor
from .scripts import Scripts

_READ_SECONDS = 0.5


class Reporter:
    """A guard reads for the scheduler only while it waits itself, or may have to evict."""

    def __init__(
        self,
        client: Client,
        monitor: Monitor,
        dispatcher: Dispatcher,
        evictor: Evictor,
        scripts: Scripts,
        newcomers: Callable[[], Iterable[str]],
        tasks: Tasks,
    ) -> None:
        self._newcomers, self._scripts = newcomers, scripts
        self._client, self._monitor, self._evictor, self._tasks = client, monitor, evictor, tasks
        self._wake = asyncio.Event()
        self._loop: asyncio.Task[None] | None = None
        self._status = Status()
        client.status_changed.connect(self._on_status)
        monitor.readings.connect(self._on_reading)
        dispatcher.finished.connect(self.report_soon)
        client.replied.connect(self._on_reply)

    def report_soon(self) -> None:
        """Report at once, since something has changed."""
        self._wake.set()
        if self._loop is None or self._loop.done():
            self._loop = self._tasks.start(self._keep_reporting())

    @property
    def _is_needed(self) -> bool:
        if any(pending.is_waiting for pending in self._client.requests.values()):
            return True
        return bool(self._client.status.wanted) and self._takes_turns

    @property
    def _takes_turns(self) -> bool:
        return self._evictor.takes_turns or bool(self._scripts.running)

    def _on_status(self) -> None:
        before, self._status = self._status, self._client.status
        is_news = (before.poll, before.wanted) != (self._status.poll, self._status.wanted)
        if is_news and self._is_needed:
            self.report_soon()

    def _on_reply(self, pending: Pending) -> None:
        if self._loop is None or self._loop.done():
            self.report_soon()

    def _on_reading(self, snapshot: Snapshot) -> None:
        self._client.start()
        if not self._is_needed or self._loop is None or self._loop.done():
            self.report_soon()  # Otherwise the reading may be the loop's own.

    async def _keep_reporting(self) -> None:
        while self._wake.is_set():
            self._wake.clear()
            if self._is_needed:
                began_at = time.monotonic()
                confirm = any(request.needs_quiet for request, _ in self._client.status.waiting)
                snapshot = await self._monitor.fresh(confirm=confirm)
                await self._report(snapshot, began_at)
                # A kernel that only seems busy is offered as soon as that can be told.
                pause = SHORTEST_SAMPLE_SECONDS if snapshot.unconfirmed else _READ_SECONDS
                await is_set_within(self._wake, pause)
                self._wake.set()
            elif latest := self._monitor.latest:
                await self._report(latest, latest.clock)

    async def _report(self, snapshot: Snapshot, began_at: float) -> None:
        evictor = self._evictor
        report = report_of(snapshot, self._client.status, evictor.describer(snapshot))
        report = replace(report, takes_turns=self._takes_turns, parked=evictor.parked_bytes())
        report = replace(report, newcomers=tuple(dict.fromkeys(self._newcomers())))
        if report.readings:
            starting = evictor.starting(snapshot.state)
            with_scripts = (self._scripts.set_apart(one, snapshot) for one in report.readings)
            readings = tuple(replace(reading, starting=starting) for reading in with_scripts)
            report = replace(report, readings=readings, ram=await in_thread(read_host_ram))
        self._client.report(report, began_at)
