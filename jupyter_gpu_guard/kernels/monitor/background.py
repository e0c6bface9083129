"""Takes the occasional readings that history and the policies need when no client asks."""

from __future__ import annotations

import asyncio

from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks
from ...settings import GpuGuardSettings
from ..kernel import Kernel
from ..launch import Event, Launch
from ..registry import KernelRegistry
from .history import INTERVAL_SECONDS
from .monitor import MAX_AGE_SECONDS, Monitor


class BackgroundReadings:
    """Takes readings for as long as there are kernels, more often while one may use a GPU."""

    def __init__(
        self,
        registry: KernelRegistry,
        monitor: Monitor,
        settings: GpuGuardSettings,
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._monitor = monitor
        self._settings = settings
        self._tasks = tasks
        self._task: asyncio.Task[None] | None = None
        registry.events.connect(self.on_event)
        monitor.readings.connect(self.on_reading)

    def start(self) -> None:
        """Start the readings, if they are needed and not running."""
        if self._is_needed() and (self._task is None or self._task.done()):
            self._task = self._tasks.start(self._run())

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        """Start the readings when a kernel is launched."""
        if event == "launched":
            self.start()

    def on_reading(self, snapshot: Snapshot) -> None:
        """Keep idle cullers away from work that Jupyter cannot see, if the admin wants that."""
        if not self._settings.count_gpu_work_as_activity or snapshot.state.status != "ok":
            return
        for holder in snapshot.state.holders:
            if holder.state == "busy" and holder.kind in ("kernel", "terminal", "leftover"):
                self._registry.source.note_activity(holder.kernel_id)

    def _is_needed(self) -> bool:
        return any(self._registry.launches()) or self._settings.count_gpu_work_as_activity

    async def _run(self) -> None:
        while self._is_needed():
            await asyncio.sleep(MAX_AGE_SECONDS)
            if self._monitor.age >= self._interval():
                await self._monitor.recent(background=True)

    def _interval(self) -> float:
        # A kernel that crashes is explained from the last reading before its death.
        launches = (launch for _, launch in self._registry.launches())
        if any(launch.cells.running and launch.agent.imported_framework for launch in launches):
            return MAX_AGE_SECONDS
        return min(
            INTERVAL_SECONDS - MAX_AGE_SECONDS, self._settings.idle_timeout / 4 or INTERVAL_SECONDS
        )
