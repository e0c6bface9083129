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

from ..attribution.survey import KernelFacts, Snapshot, Survey, as_stale
from ..concurrency import Tasks, in_thread
from ..driver import problems
from ..kernels.kernel import Kernel
from ..kernels.launch import Launch
from ..kernels.registry import KernelRegistry
from ..model import Finding, Gpu, Holder, State
from .history import History
from .kernel_view import with_kernels

MAX_AGE_SECONDS = 1.0
_DEADLINE_SECONDS = 2.7
# A kernel that holds the GIL answers late. Its figures then arrive with a later reading.
_AGENT_WAIT_SECONDS = 0.3
_FAILED = Finding("unknown", "GPU Guard could not read this machine. The server's log says why.")


class Monitor:
    def __init__(
        self, survey: Survey, registry: KernelRegistry, tasks: Tasks, log: logging.Logger
    ) -> None:
        self.history = History()
        #: Applied in order to each state before anyone sees it.
        self.amendments: list[Callable[[State], State]] = []
        #: Told of each new reading.
        self.observers: list[Callable[[Snapshot], None]] = []
        self._survey = survey
        self._registry = registry
        self._tasks = tasks
        self._log = log
        self._surveyed: Snapshot | None = None
        self._amended: Snapshot | None = None
        self._began_at = -math.inf
        self._was_background = False
        self._reading: asyncio.Task[None] | None = None
        self._asking: dict[Launch, asyncio.Task[None]] = {}
        self._scrutinized: set[str] = set()
        self._logged: set[str] = set()

    @property
    def latest(self) -> Snapshot | None:
        if self._amended is None and self._surveyed:
            self._amended = self._amend(self._surveyed)
        return self._amended

    @property
    def age(self) -> float:
        """Seconds since the latest reading began."""
        return time.monotonic() - self._began_at

    @property
    def is_linux(self) -> bool:
        """Linux proper: under WSL2, Windows manages the GPU."""
        return sys.platform == "linux" and not (self._surveyed and self._surveyed.wddm)

    def changed(self) -> None:
        """Something other than the driver's figures has changed."""
        self._amended = None

    async def recent(self, *, background: bool = False) -> Snapshot:
        """A reading at most a second old, shared with every other caller."""
        latest = self.latest
        if latest and self.age < MAX_AGE_SECONDS:
            left_asleep = self._was_background and not background and _is_asleep(latest.state)
            if not left_asleep:
                return latest
        return await self._wait_for(self._reading or self._start(background))

    async def fresh(self, *, scrutinize: str | None = None, background: bool = False) -> Snapshot:
        """A reading that begins after this call, with the very latest on one holder's work."""
        if scrutinize:
            self._scrutinized.add(scrutinize)
        if under_way := self._reading:
            await asyncio.wait([under_way], timeout=_DEADLINE_SECONDS)
            if not under_way.done():
                return self._amend(as_stale(self._surveyed, problems.NOT_ANSWERING))
        return await self._wait_for(self._reading or self._start(background))

    def reader_for_threads(self) -> Callable[[], State]:
        """A function that blocks another thread until there is a fresh reading."""
        loop = asyncio.get_running_loop()
        return lambda: asyncio.run_coroutine_threadsafe(self.fresh(), loop).result().state

    def close(self) -> None:
        self._survey.close()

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
            await self._ask_agents()
            began_at, gpus = time.monotonic(), self._surveyed.state.gpus if self._surveyed else ()
            kernels = {launch.id: _facts(launch, gpus) for _, launch in self._registry.launches()}
            roots = self._registry.roots()
            snapshot = await in_thread(
                partial(
                    self._survey.take, roots, kernels, background=background, scrutinize=scrutinize
                )
            )
        finally:
            self._reading = None
        previous, self._surveyed, self._amended = self._surveyed, snapshot, None
        self._began_at, self._was_background = began_at, background
        self._log_problems(snapshot.state)
        self._follow_kernels(previous, snapshot)
        self.history.record(snapshot.state, snapshot.at)
        for observe in self.observers:
            observe(self.latest or snapshot)

    def _amend(self, snapshot: Snapshot) -> Snapshot:
        state = with_kernels(snapshot, self._registry.kernels.values())
        for amend in self.amendments:
            state = amend(state)
        return replace(snapshot, state=state)

    async def _ask_agents(self) -> None:
        """Ask only the agents that may have news, so that an idle kernel is left in peace."""
        self._asking = {launch: task for launch, task in self._asking.items() if not task.done()}
        asked = {
            launch: self._tasks.start(launch.refresh_status())
            for _, launch in self._registry.launches()
            if launch.has_agent and launch not in self._asking and not launch.parked
            if launch.status_is_old or (launch.running and launch.imported_framework)
        }
        if asked:
            self._asking |= asked
            await asyncio.wait(asked.values(), timeout=_AGENT_WAIT_SECONDS)

    def _follow_kernels(self, previous: Snapshot | None, snapshot: Snapshot) -> None:
        state = snapshot.state
        has_gpu = bool(state.gpus or (state.problem and state.problem.cause != "no_driver"))
        now, before = _kernel_holders(snapshot), _kernel_holders(previous)
        for kernel, launch in self._registry.launches():
            if has_gpu:
                self._connect(kernel, launch)
            if holder := now.get(launch.id):
                earlier = before.get(launch.id)
                moved = earlier is None or holder.usage != earlier.usage
                launch.status_is_old |= moved or holder.state == "busy"
                launch.peak_bytes = max(launch.peak_bytes, holder.bytes or 0)

    def _connect(self, kernel: Kernel, launch: Launch) -> None:
        if launch.link is None:
            launch.connect(kernel.manager.get_connection_info())
            if kernel.speaks_python:
                self._tasks.start(launch.install_agent())

    def _log_problems(self, state: State) -> None:
        """One entry for each fault, however its symptoms change while it lasts."""
        faults = {gpu.uuid: gpu.problem for gpu in state.gpus} | {"driver": state.problem}
        for key, problem in faults.items():
            if problem and problem.cause != "gpu_asleep" and key not in self._logged:
                level = logging.INFO if problem.cause == "no_driver" else logging.WARNING
                self._log.log(level, "GPU Guard: %s", problem.summary)
        self._logged = {key for key, problem in faults.items() if problem}


def _facts(launch: Launch, gpus: Sequence[Gpu]) -> KernelFacts:
    devices = launch.devices(gpus).items()
    return KernelFacts(
        launch.cells(),
        {gpu: device["reserved_bytes"] or None for gpu, device in devices},
        {gpu: device["managed_bytes"] for gpu, device in devices if device["managed_bytes"]},
    )


def _kernel_holders(snapshot: Snapshot | None) -> dict[str, Holder]:
    holders = snapshot.state.holders if snapshot else ()
    return {holder.id: holder for holder in holders if holder.kind == "kernel"}


def _is_asleep(state: State) -> bool:
    return state.problem == problems.ASLEEP or any(gpu.asleep for gpu in state.gpus)
