"""Adopts outside kernels: at a user's request, or from a guard that has died."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from functools import cached_property, partial

from ..attribution.kernel_search import KernelSearch
from ..attribution.owners import is_outside_kernel
from ..attribution.processes import Process
from ..attribution.snapshot import Snapshot
from ..concurrency import Tasks, in_thread
from ..kernels import ownership
from ..kernels.monitor.monitor import Monitor
from ..kernels.other_guards import OtherGuards
from ..kernels.outside import OutsideKernel, describe
from ..kernels.registry import KernelRegistry
from ..model import Action, GoneError, RefusedError
from .dispatcher import Dispatcher
from .parking.by_driver import ByDriver
from .request import ActionRequest

_INSTALL_SECONDS = 5
_SCAN_SECONDS = 2
#: A kernel that the driver has parked is in no reading, so its guard is checked this often.
_QUIET_SCAN_SECONDS = 5


class OutsideKernels:
    """Finds the user's kernels that other programs started, and brings them under this guard.

    Until it is adopted, a kernel is only listened to. Adopting it claims it from the user's other
    guards, and installs the agent.
    """

    def __init__(
        self,
        registry: KernelRegistry,
        monitor: Monitor,
        dispatcher: Dispatcher,
        by_driver: ByDriver,
        other_guards: OtherGuards,
        tasks: Tasks,
    ) -> None:
        self._registry = registry
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._by_driver = by_driver
        self._other_guards = other_guards
        self._tasks = tasks
        #: Each ends with why the kernel could not be adopted, or with ``None``.
        self._adoptions: dict[str, asyncio.Task[RefusedError | None]] = {}
        self._searching = asyncio.Lock()
        self._scanning: asyncio.Task[None] | None = None
        self._next_scan_at = 0.0
        self._ignores_readings = False
        monitor.readings.connect(self._on_reading)

    async def prepare_for(self, holder_id: str, action: Action, request: ActionRequest) -> None:
        """Adopt the kernel if this action needs that.

        A release works without a guard, so a failure to adopt does not stop it. A release of caches
        alone goes to many kernels at once, and so is no request to guard this one.
        """
        if action in ("drop", "park", "resume"):
            await self.adopt(holder_id)
        elif action == "release" and not request.caches_only:
            with suppress(RefusedError):
                await self.adopt(holder_id)

    async def adopt(self, holder_id: str) -> None:
        """Adopt an outside kernel at a user's request. Do nothing for any other holder."""
        if not holder_id.startswith("process-"):
            return
        if holder_id not in self._registry.outside:
            if (process := (await self._find()).get(holder_id)) is None:
                return
            self._start_adoption(holder_id, process)
        if adoption := self._adoptions.get(holder_id):
            finished, _ = await asyncio.wait([adoption], timeout=_INSTALL_SECONDS)
            if not finished:
                raise RefusedError("busy", "The kernel is running a cell.")
            if refusal := adoption.result():
                raise refusal

    async def adopt_all(self) -> None:
        """Adopt each outside kernel that has no guard, until cancelled."""
        self._ignores_readings = True
        while True:
            found = await self._find()
            await self._forget_dead_kernels()
            if new := found.keys() - self._registry.outside.keys():
                guards = await in_thread(ownership.guards)
                for key in (key for key in new if not guards.get(found[key].pid)):
                    self._start_adoption(key, found[key])
            await asyncio.sleep(_SCAN_SECONDS)

    def ignore_all(self) -> None:
        """Neither listen to outside kernels, nor take any over from a guard that has died."""
        self._ignores_readings = True

    async def leave(self) -> None:
        """Let go of the outside kernels, and first resume those that the driver has parked.

        Parked tensors return by themselves, and stay on record for the next guard.
        """
        self._ignores_readings = True  # So that nothing is taken over meanwhile.
        for adoption in self._adoptions.values():
            adoption.cancel()
        await self._dispatcher.finish_moves()
        pids = {kernel.process.pid for kernel in self._monitor.unguarded.values()}
        launches = self._registry.launches()
        outside = [launch for kernel, launch in launches if kernel.listing.outside]
        for launch in outside:
            try:
                if launch.park.is_parked_by_driver:
                    await self._resume_if_quiet(launch.id)
                await launch.agent.ask("stop_taking_turns")
            except (RefusedError, GoneError) as error:
                message = f"{launch.root.label!r} is left as it is: {error}"
                if launch.park.is_parked_by_driver:
                    message += " `jupyter gpu-guard resume` brings it back."
                self._tasks.log.warning("GPU Guard: %s", message)
            if launch.park.phase == "running":
                pids.add(launch.root.pid)
        await self._dispatcher.finish_moves()  # A cell may have begun a resume meanwhile.
        if pids:
            await in_thread(partial(ownership.give_up, pids))

    async def _resume_if_quiet(self, holder_id: str) -> None:
        """Resume a kernel unless any GPU is in use, since a failed restore would lose it."""
        holders = (await self._monitor.fresh(confirm=True)).state.holders
        if any(h.state in ("busy", "unknown") and h.kind != "desktop" for h in holders):
            raise RefusedError("busy", "Other work is on a GPU.")
        await self._dispatcher.act(holder_id, "resume", ActionRequest("its guard"))

    @cached_property
    def _search(self) -> KernelSearch:
        return KernelSearch()

    async def _find(self) -> dict[str, Process]:
        async with self._searching:
            return await in_thread(self._search.find)

    def _on_reading(self, snapshot: Snapshot) -> None:
        is_due = time.monotonic() > self._next_scan_at
        has_any = any("outside" in holder.reach for holder in snapshot.state.holders)
        is_scanning = self._scanning and not self._scanning.done()
        if (is_due or has_any) and not (is_scanning or self._ignores_readings):
            self._next_scan_at = time.monotonic() + _QUIET_SCAN_SECONDS
            self._scanning = self._tasks.start(self._scan(snapshot))

    async def _scan(self, snapshot: Snapshot) -> None:
        """Listen to the unguarded kernels of a reading, and adopt those whose guard has died."""
        await self._forget_dead_kernels()
        guards = await in_thread(ownership.guards)
        for key, account in snapshot.accounts.items():
            kernel = account.owner.head
            if kernel and is_outside_kernel(account.owner) and kernel.pid not in guards:
                with suppress(RefusedError):
                    await self._listen(key, kernel)
        orphaned = {pid for pid, guard in guards.items() if guard is None}
        if orphaned:
            for key, process in (await self._find()).items():
                if process.pid in orphaned:
                    self._start_adoption(key, process)
        await self._other_guards.refresh()

    async def _forget_dead_kernels(self) -> None:
        unguarded = self._monitor.unguarded
        processes = {key: kernel.process for key, kernel in unguarded.items()}
        if not processes:
            return
        for key in await in_thread(lambda: [k for k in processes if not processes[k].handle()]):
            if kernel := unguarded.pop(key, None):
                kernel.close()
            if adoption := self._adoptions.pop(key, None):
                adoption.cancel()

    async def _listen(self, key: str, process: Process) -> OutsideKernel:
        unguarded = self._monitor.unguarded
        if key not in unguarded:
            listing = await in_thread(partial(describe, key, process))
            if key in self._registry.outside:
                raise RefusedError("in_progress", "It has just been taken on.")
            unguarded[key] = unguarded.get(key) or OutsideKernel(process, listing)
        return unguarded[key]

    def _start_adoption(self, key: str, process: Process) -> None:
        """Start to adopt a kernel, unless that is under way, done or known to be impossible."""
        earlier = self._adoptions.get(key)
        if earlier and not earlier.done():
            return
        has_result = earlier and not earlier.cancelled() and not earlier.exception()
        refusal = earlier.result() if earlier and has_result else None
        cannot_have_agent = refusal is not None and refusal.reason == "no_agent"
        if key not in self._registry.outside and not cannot_have_agent:
            self._adoptions[key] = self._tasks.start(self._adopt(key, process))

    async def _adopt(self, key: str, process: Process) -> RefusedError | None:
        try:
            kernel = await self._listen(key, process)
            had_guard = process.pid in await in_thread(ownership.guards)
            if not await in_thread(partial(ownership.claim, process.pid)):
                return RefusedError("unreachable", "Another guard has it, and has not answered.")
            parked = await self._by_driver.inherit(key) if had_guard else None
            has_agent = bool(parked) or (had_guard and await kernel.has_agent())
            if not has_agent:
                await kernel.install_agent()
        except RefusedError as refusal:
            if refusal.reason == "no_agent":
                await in_thread(partial(ownership.give_up, [process.pid]))
            return refusal
        try:
            with suppress(RefusedError, GoneError):  # It has died meanwhile.
                launch = await self._registry.add_outside(kernel.listing)
                launch.cells.last_used = kernel.cells.last_used
                launch.agent.use_count = kernel.use_count
                await launch.take_over(parked)
        finally:
            self._monitor.unguarded.pop(key, kernel).close()
            self._adoptions.pop(key, None)
        await self._monitor.fresh(background=True)
        self._tasks.log.info("GPU Guard: guarding the outside kernel with PID %s", process.pid)
        return None
