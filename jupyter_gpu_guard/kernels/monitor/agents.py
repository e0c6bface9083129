"""Installs the agent in each kernel, and keeps its status as recent as the readings."""

from __future__ import annotations

import asyncio

from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks
from ...model import Holder
from ..launch import Launch
from ..registry import KernelRegistry

# A kernel that holds the GIL answers late. Its figures then arrive with a later reading.
_WAIT_SECONDS = 0.3


class Agents:
    """Works before and after each of the monitor's readings."""

    def __init__(self, registry: KernelRegistry, tasks: Tasks) -> None:
        self._registry = registry
        self._tasks = tasks
        self._asking: dict[Launch, asyncio.Task[None]] = {}
        self._holders: dict[str, Holder] = {}

    async def catch_up(self) -> None:
        """Refresh the status of the kernels that may have news, and leave idle ones in peace."""
        self._asking = {launch: task for launch, task in self._asking.items() if not task.done()}
        asked = {
            launch: self._tasks.start(launch.agent.refresh_status())
            for _, launch in self._registry.launches()
            if launch not in self._asking and _may_have_news(launch)
        }
        if asked:
            self._asking |= asked
            await asyncio.wait(asked.values(), timeout=_WAIT_SECONDS)

    def on_reading(self, snapshot: Snapshot) -> None:
        """Connect to new kernels, and mark a status as old where the memory has changed."""
        state, before = snapshot.state, self._holders
        has_gpu = bool(state.gpus or (state.problem and state.problem.cause != "no_driver"))
        self._holders = {holder.id: holder for holder in state.holders if holder.kind == "kernel"}
        for kernel, launch in self._registry.launches():
            if has_gpu and launch.agent.link is None:
                launch.connect(kernel.listing.connection)
                if kernel.listing.is_python:
                    self._tasks.start(launch.install_agent())
            if holder := self._holders.get(launch.id):
                moved = launch.id not in before or holder.usage != before[launch.id].usage
                launch.agent.status_is_old |= moved or holder.state == "busy"
                launch.peak_bytes = max(launch.peak_bytes, holder.bytes or 0)


def _may_have_news(launch: Launch) -> bool:
    agent = launch.agent
    may_allocate = launch.cells.running and agent.imported_framework
    may_answer = agent.is_ready and not (launch.park.is_parked_by_driver or launch.blocked_threads)
    has_background_work = agent.status.get("background_work")
    return may_answer and bool(agent.status_is_old or may_allocate or has_background_work)
