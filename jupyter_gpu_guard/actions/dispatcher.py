"""Runs actions: one at a time for each holder, checked against a fresh reading, and recorded."""

from __future__ import annotations

import asyncio
from dataclasses import replace

from ..concurrency import Tasks
from ..model import Action, Cost, GoneError, Holder, Outcome, RefusedError, State
from ..monitor.monitor import Monitor
from ..settings import GpuGuardSettings
from .journal import Journal
from .request import ActionRequest, Appraiser, Order, Performer, approve, check

_UNDER_WAY = {
    "release": "Releasing",
    "drop": "Dropping",
    "park": "Preparing to park",
    "resume": "Copying back to the GPU",
    "restart": "Restarting",
    "shutdown": "Shutting down",
    "end": "Ending",
    "ask": "Asking",
}
# These wait for the kernel, which may be stuck in CUDA, and nothing is lost if they are cut off.
_GIVE_WAY = ("release", "drop")
_CUT_IN = ("restart", "shutdown")


class Dispatcher:
    def __init__(
        self, monitor: Monitor, journal: Journal, settings: GpuGuardSettings, tasks: Tasks
    ) -> None:
        self.performers: dict[Action, Performer] = {}
        self.appraisers: dict[Action, Appraiser] = {}
        self._monitor = monitor
        self._journal = journal
        self._settings = settings
        self._tasks = tasks
        self._under_way: dict[str, tuple[Action, asyncio.Task[Outcome | Exception]]] = {}
        self._progress: dict[str, str] = {}

    async def act(self, holder_id: str, action: Action, request: ActionRequest) -> Outcome:
        if request.force and action in _CUT_IN and (earlier := self._giving_way(holder_id)):
            earlier.cancel()
            await asyncio.wait([earlier])
        if holder_id in self._under_way:
            raise RefusedError("in_progress", "Another action on this holder is under way.")
        # A task of its own, which goes on when the caller gives up.
        task = self._tasks.start(self._perform(holder_id, action, request))
        self._under_way[holder_id] = action, task
        task.add_done_callback(lambda _: self._finish(holder_id))
        if not (await asyncio.wait([task], timeout=self._settings.action_timeout))[0]:
            overdue = "This is taking longer than expected, and is left to finish"
            self.report(holder_id, overdue)
            raise RefusedError("overdue", f"{overdue}.")
        if task.cancelled():
            raise RefusedError("cut_off", "The kernel was restarted or shut down meanwhile.")
        result = task.result()
        if isinstance(result, Exception):
            raise result
        return result

    async def appraise(self, holder_id: str, action: Action, request: ActionRequest) -> Cost:
        """What the action would cost. It changes nothing."""
        if holder_id in self._under_way and not (action in _CUT_IN and self._giving_way(holder_id)):
            raise RefusedError("in_progress", "Another action on this holder is under way.")
        cost = await self.appraisers[action](await self._order(holder_id, action, request), True)
        return replace(cost, working=True) if holder_id in self._under_way else cost

    def report(self, holder_id: str, step: str) -> None:
        self._progress[holder_id] = step
        self._monitor.changed()

    def with_progress(self, state: State) -> State:
        if not self._progress:
            return state
        return replace(state, holders=tuple(map(self._holder_with_progress, state.holders)))

    def _holder_with_progress(self, holder: Holder) -> Holder:
        step = self._progress.get(holder.id)
        if not step:
            return holder
        left = _CUT_IN if self._giving_way(holder.id) else ()
        return replace(holder, progress=step, actions=tuple(a for a in holder.actions if a in left))

    def _giving_way(self, holder_id: str) -> asyncio.Task[Outcome | Exception] | None:
        action, task = self._under_way.get(holder_id, (None, None))
        return task if action in _GIVE_WAY else None

    def _finish(self, holder_id: str) -> None:
        del self._under_way[holder_id]
        self._progress.pop(holder_id, None)
        self._monitor.changed()

    async def _order(self, holder_id: str, action: Action, request: ActionRequest) -> Order:
        before = await self._monitor.fresh(scrutinize=holder_id)
        holder = check(before.state, holder_id, action, request)
        return Order(holder, request, before, self._monitor.fresh)

    async def _perform(
        self, holder_id: str, action: Action, request: ActionRequest
    ) -> Outcome | Exception:
        holder = None
        try:
            order = await self._order(holder_id, action, request)
            await approve(order, action, self.appraisers.get(action))
            holder = order.holder
            self.report(holder_id, _UNDER_WAY[action])
            outcome = await self.performers[action](order)
        except (RefusedError, GoneError) as error:
            if holder:
                self._journal.record(action, "failed", holder, request, Outcome(None, str(error)))
            return error
        self._journal.record(action, "done", holder, request, outcome)
        return outcome
