"""Takes readings on demand, one at a time, off the event loop."""

from __future__ import annotations

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ...allowed import with_actions
from ...attribution.activity import BUSY_FOR_SECONDS, SHORTEST_SAMPLE_SECONDS
from ...attribution.snapshot import Snapshot, as_stale
from ...attribution.survey import MOST_FIRST_READINGS, KernelFacts, Survey
from ...attribution.suspects import with_suspects
from ...concurrency import Signal, Tasks, in_thread
from ...driver import problems
from ...model import Finding, Gpu, State
from ..kernel import Kernel
from ..launch import Event, Launch
from ..outside import OutsideKernel
from ..registry import KernelRegistry
from .agents import Agents
from .history import History
from .kernel_view import with_kernels

#: Adds to a reading what one part of the guard knows. It leaves each holder's actions alone.
View = Callable[[Snapshot], State]

MAX_AGE_SECONDS = 1.0
_DEADLINE_SECONDS = 2.7
_SETTLING_SECONDS = BUSY_FOR_SECONDS + 1
#: The process that reads the driver may take this many of the reader's deadlines to start.
_READINGS_WHILE_STARTING = 5
_FAILED = Finding("unknown", "GPU Guard could not read this machine. The server's log says why.")


class Monitor:
    """The source of all of a guard's readings. ``readings`` announces each one."""

    def __init__(
        self,
        survey: Survey,
        registry: KernelRegistry,
        views: Sequence[View],
        changed: Signal[[]],
        tasks: Tasks,
    ) -> None:
        """``changed`` signals that a view has changed between two readings."""
        self.history = History()
        self.readings: Signal[[Snapshot]] = Signal(tasks.log)
        #: The outside kernels that are only listened to, by holder id.
        self.unguarded: dict[str, OutsideKernel] = {}
        self.may_unload = survey.may_unload
        self._survey = survey
        self._registry = registry
        self._views = views
        self._agents = Agents(registry, tasks)
        self._tasks = tasks
        self._surveyed: Snapshot | None = None
        self._amended: Snapshot | None = None
        self._began_at = self._ended_at = -math.inf
        self._was_background = False
        self._reading: asyncio.Task[None] | None = None
        self._repeating: asyncio.Task[Snapshot] | None = None
        #: The latest reading that was itself a repeat.
        self._repeated: Snapshot | None = None
        self._scrutinized: set[str] = set()
        self._logged: set[str] = set()
        self._importing: set[Launch] = set()
        changed.connect(self._forget_views)
        registry.events.connect(self._on_event)

    @property
    def latest(self) -> Snapshot | None:
        """The last reading, however old, with what the views know now."""
        if self._amended is None and self._surveyed:
            self._amended = self._amend(self._surveyed)
        return self._amended

    @property
    def age(self) -> float:
        """Seconds since the latest reading began."""
        return time.monotonic() - self._began_at

    async def recent(self, *, background: bool = False) -> Snapshot:
        """Return a reading at most a second old, shared with every other caller.

        If it has unconfirmed holders, it is repeated once, a moment later.
        """
        snapshot = self.latest
        if snapshot is None or not self._is_recent(snapshot, background):
            snapshot = await self._wait_for(self._reading or self._start(background))
        if not snapshot.unconfirmed or self._surveyed is self._repeated:
            return snapshot
        if self._repeating is None or self._repeating.done():
            self._repeating = self._tasks.start(self._repeat(None, background))
        return await asyncio.shield(self._repeating)

    async def fresh(
        self, *, scrutinize: str | None = None, confirm: bool = False, background: bool = False
    ) -> Snapshot:
        """Return a reading that begins after this call.

        Its sizes are current, but whether a holder is idle may be ``unconfirmed``. It sleeps only
        to confirm those, and only if asked to ``confirm``, or to ``scrutinize`` a holder: that one
        is judged on its very latest work.
        """
        for _ in range(_READINGS_WHILE_STARTING):
            snapshot = await self._next_reading(scrutinize, background)
            if snapshot.state.problem != problems.STARTING:
                break
        if snapshot.unconfirmed and (confirm or scrutinize):
            return await self._repeat(scrutinize, background)
        return snapshot

    async def first(self) -> Snapshot:
        """Return a confirmed fresh reading, and give a driver that has never answered more time."""
        for _ in range(MOST_FIRST_READINGS):
            if not (snapshot := await self.fresh(confirm=True)).awaits_first_answer:
                break
        return snapshot

    async def settled(self, holder_id: str) -> Snapshot:
        """Return a fresh reading, after waiting out a burst that makes this holder seem busy."""
        snapshot = await self.fresh(scrutinize=holder_id)
        deadline = time.monotonic() + _SETTLING_SECONDS
        while holder_id in snapshot.settling and time.monotonic() < deadline:
            await asyncio.sleep(SHORTEST_SAMPLE_SECONDS)
            snapshot = await self.fresh(scrutinize=holder_id)
        return snapshot

    def _is_recent(self, latest: Snapshot, background: bool) -> bool:
        must_wake_gpu = self._was_background and not background and _is_asleep(latest.state)
        return self.age < MAX_AGE_SECONDS and not must_wake_gpu

    async def _repeat(self, scrutinize: str | None, background: bool) -> Snapshot:
        """Read again, as soon as the holders' CPU time since the last reading tells something."""
        await asyncio.sleep(self._ended_at + SHORTEST_SAMPLE_SECONDS - time.monotonic())
        snapshot = await self._next_reading(scrutinize, background)
        self._repeated = self._surveyed
        return snapshot

    async def _next_reading(self, scrutinize: str | None, background: bool) -> Snapshot:
        if scrutinize:
            self._scrutinized.add(scrutinize)
        if under_way := self._reading:
            await asyncio.wait([under_way], timeout=_DEADLINE_SECONDS)
            if not under_way.done():
                return self._amend(as_stale(self._surveyed, problems.NOT_ANSWERING))
        return await self._wait_for(self._reading or self._start(background))

    def reader_for_threads(self) -> Callable[[], State]:
        """Return a function that blocks another thread until there is a fresh reading."""
        loop = asyncio.get_running_loop()
        return lambda: asyncio.run_coroutine_threadsafe(self.fresh(), loop).result().state

    def close(self) -> None:
        """Stop the process that reads the driver."""
        self._survey.close()

    def _on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        self._forget_views()
        # The import sets off a reading, which is too early for what the same cell allocates.
        if event == "framework_imported":
            self._importing.add(launch)
        elif event in ("cell_ended", "ended") and launch in self._importing:
            self._importing.remove(launch)
            self._began_at -= MAX_AGE_SECONDS

    def _forget_views(self) -> None:
        self._amended = None

    def _start(self, background: bool) -> asyncio.Task[None]:
        self._reading = self._tasks.start(self._read(background))
        return self._reading

    async def _wait_for(self, reading: asyncio.Task[None]) -> Snapshot:
        done, _ = await asyncio.wait([reading], timeout=_DEADLINE_SECONDS)
        if done and not reading.cancelled() and not reading.exception() and self.latest:
            return self.latest
        return self._amend(as_stale(self._surveyed, _FAILED if done else problems.NOT_ANSWERING))

    async def _read(self, background: bool) -> None:
        scrutinize, self._scrutinized = self._scrutinized, set()
        try:
            await self._registry.sync()
            await self._agents.catch_up()
            began_at, gpus = time.monotonic(), self._surveyed.state.gpus if self._surveyed else ()
            kernels = {
                key: KernelFacts(kernel.activity(), kernel.activity)
                for key, kernel in self.unguarded.items()
            }
            for kernel, launch in self._registry.launches():
                kernels[launch.id] = _facts(kernel, launch, gpus)
            take = partial(self._survey.take_once, background=background, scrutinize=scrutinize)
            snapshot = await in_thread(partial(take, self._registry.roots(), kernels))
        finally:
            self._reading = None
        self._surveyed, self._amended = snapshot, None
        self._began_at, self._was_background = began_at, background
        self._ended_at = time.monotonic()
        self._log_problems(snapshot.state)
        self._agents.on_reading(snapshot)
        self.history.record(snapshot.state, snapshot.at)
        self.readings(self.latest or snapshot)

    def _amend(self, snapshot: Snapshot) -> Snapshot:
        """Add the kernels and the views to a snapshot, and work out the actions again."""
        untouched = set(map(id, snapshot.state.holders))
        state = with_kernels(snapshot, self._registry.kernels.values())
        snapshot = replace(snapshot, state=with_suspects(state))
        for view in self._views:
            snapshot = replace(snapshot, state=view(snapshot))
        state = with_suspects(snapshot.state)  # A Hub may have named some of the memory since.
        holders = tuple(
            holder
            if id(holder) in untouched
            else with_actions(holder, current=state.status == "ok")
            for holder in state.holders
        )
        return replace(snapshot, state=replace(state, holders=holders))

    def _log_problems(self, state: State) -> None:
        """Log each fault once, however its symptoms change while it lasts."""
        faults = {gpu.uuid: gpu.problem for gpu in state.gpus} | {"driver": state.problem}
        if state.problem == problems.STARTING:
            return
        for key, problem in faults.items():
            if problem and problem.cause != "gpu_asleep" and key not in self._logged:
                level = logging.INFO if problem.cause == "no_driver" else logging.WARNING
                self._tasks.log.log(level, "GPU Guard: %s", problem.summary)
        self._logged = {key for key, problem in faults.items() if problem}


def _facts(kernel: Kernel, launch: Launch, gpus: Sequence[Gpu]) -> KernelFacts:
    devices, listing = launch.devices(gpus).items(), kernel.listing
    own_ports = 5 if listing.connection.get("transport") == "tcp" else 0
    if listing.is_python and sys.platform != "win32":
        own_ports += 1  # ipykernel also listens for the output of forked children.
    return KernelFacts(
        launch.activity(),
        launch.activity,
        {gpu: device["reserved_bytes"] or None for gpu, device in devices},
        {gpu: device["managed_bytes"] for gpu, device in devices if device["managed_bytes"]},
        has_reported=bool(launch.agent.status),
        own_ports=own_ports,
    )


def _is_asleep(state: State) -> bool:
    return state.problem == problems.ASLEEP or any(gpu.asleep for gpu in state.gpus)
