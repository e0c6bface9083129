"""Works out which requests fit a GPU, taking them in the order of the queue.

Room that is granted is taken off the free memory before the next request is looked at. A later
request goes ahead only with room that the first in the queue cannot use, whichever holders leave.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from operator import attrgetter

from msgspec import Struct

from ...model import CONTEXT_BYTES
from .messages import Holding, Queued, Reading, Reason, Request

_MOST_NAMED = 3
_BYTES, _HIDDEN, _SHORTFALL = map(attrgetter, ("bytes", "hidden", "shortfall"))
#: Their room is for all that their holder allocates, and so for its later requests too.
_KEPT_KINDS = ("cell", "peak", "notebook", "command")
#: They are for a cell that has yet to start.
_BEFORE_CELL = ("cell", "peak")


class Totals:
    """What the planner needs to know of one reading, worked out once."""

    def __init__(self, reading: Reading) -> None:
        self.reading, holdings = reading, reading.holdings
        self.by_id: dict[str | None, Holding] = {holding.id: holding for holding in holdings}
        #: The most that each holder which may be working has, by its id.
        self.working: dict[str | None, int] = {
            h.id: h.bytes + h.hidden for h in holdings if h.state in ("busy", "unknown")
        }
        self.working_bytes = sum(self.working.values())
        by_size = sorted(holdings, key=_BYTES, reverse=True)
        self._sizes = [holding.bytes for holding in reversed(by_size)]
        #: The free memory if every holder left.
        self.capacity = reading.free + reading.unattributed + sum(self._sizes)
        if any(map(_HIDDEN, holdings)):
            by_size = sorted(holdings, key=_at_most, reverse=True)
        self.largest = {holding.id: holding for holding in by_size[: _MOST_NAMED + 1]}
        #: Those that are worth naming to one that waits, unless it is among the largest itself.
        self.named = self.named_to(None)

    def surplus(self, shortfall: int) -> int:
        """Return how much more than that comes free, at least, whichever holders leave for it."""
        # What is unattributed may come free in pieces of any size.
        totals = list(accumulate(self._sizes, initial=self.reading.unattributed))
        index = bisect_left(totals, shortfall, 1) - 1
        if totals[0] >= shortfall or index == len(self._sizes):
            return 0
        return max(self._sizes[index] - CONTEXT_BYTES - shortfall, 0)

    def named_to(self, holder: str | None) -> tuple[Holding, ...]:
        """Return the holders that are worth naming to this one while it waits."""
        rivals = [rival for rival in self.largest.values() if rival.id != holder][:_MOST_NAMED]
        least = max([self.reading.unattributed, *map(_at_most, rivals)]) / 4
        return tuple(one for one in rivals if self.reading.exclusive or _at_most(one) >= least)


class Fit(Struct):
    """How one request stands on one GPU. With no ``reason``, it fits."""

    queue: GpuQueue
    size: int
    shortfall: int
    reason: Reason | None
    holders: tuple[Holding, ...]


class GpuQueue:
    """One GPU, as the requests that have been planned so far leave it."""

    def __init__(self, totals: Totals, waiters: Collection[str | None]) -> None:
        """``waiters`` are the ids of the holders that wait for room."""
        self.totals, self.reading, self.gpu = totals, totals.reading, totals.reading.uuid
        self.free = self.reading.free
        self.ahead: list[Request] = []
        #: Nothing else is granted during a restore, since others may take more than they said.
        self.restore: Request | None = None
        self._reserved = self._for_commands = self._wanted = 0
        #: Whether room is reserved for somebody who does not wait, and so may take it at any time.
        self._expects_work = False
        self._kept_for: dict[str | None, int] = {}
        #: What later requests may take without delaying those that wait.
        self._slack = math.inf
        #: The holders that earlier requests wait for.
        self._awaited: set[str | None] = set()
        by_id = totals.by_id
        self._held_by_waiters = {key: by_id[key].bytes for key in by_id.keys() & waiters}
        self._beside_waiters = totals.capacity - sum(self._held_by_waiters.values())

    def reserve(self, request: Request, size: int) -> None:
        """Take granted room off the free memory."""
        self.free -= size
        self._slack -= size
        self._reserved += 1
        self._expects_work |= request.holder not in self._held_by_waiters
        if request.kind == "restore":
            self.restore = request
        elif request.kind == "command":
            self._for_commands += size
        if request.kind in _KEPT_KINDS and request.holder:
            self._kept_for[request.holder] = self._kept_for.get(request.holder, 0) + size

    def room_for(self, holder: str | None) -> int:
        """Return what is free, and not reserved for another than this holder."""
        return max(self.free + self._kept_for.get(holder, 0), 0)

    def about_to_run(self) -> Collection[str | None]:
        """Return the holders whose cells have been granted room, which a reading may show idle."""
        return self._kept_for.keys()

    def fit(self, request: Request) -> Fit:
        """Return how a request stands behind those that have joined the queue."""
        kind, holder, totals = request.kind, request.holder, self.totals
        size, free, capacity = request.sizes[self.gpu], self.free, totals.capacity
        if own := totals.by_id.get(holder):
            capacity -= own.bytes
            if kind in _BEFORE_CELL:  # A framework uses its cache before it asks the driver.
                size = max(size - own.cache, 0)
        if has_room_kept := holder in self._kept_for and kind not in _BEFORE_CELL:
            free += self._kept_for[holder]
        # Commands that are started together, and were not told to wait, all run.
        if ignores_commands := kind == "command" and request.timeout is not None:
            free += self._for_commands
        # Those before it may wait for its holder, which cannot finish while it waits itself.
        if has_room_kept or holder in self._awaited or kind == "estimate":
            shortfall, is_short = size - free, size > free
        else:
            shortfall, is_short = size - free + self._wanted, size > self._slack or size > free
        is_taken = self.reading.exclusive and (
            len(self.reading.holdings) > (own is not None)
            or (self._reserved > has_room_kept and not ignores_commands)
        )

        reason: Reason | None = None
        holders: tuple[Holding, ...] = ()
        if size > capacity and kind != "estimate":
            reason = "too_large"
        elif self.restore and kind == "estimate" and self.restore.by_driver:
            reason = "restore"
        elif (is_short and size > 0) or is_taken:
            reason = "busy"
        elif self.restore and kind != "estimate":
            reason = "restore"
        elif request.needs_quiet and ((holders := self._at_work(holder)) or self._expects_work):
            reason = "quiet"
        if reason and (is_taken or size + self._wanted > self.reading.free):
            holders = totals.named_to(holder) if holder in totals.largest else totals.named
        return Fit(self, size, shortfall if shortfall > 0 else 0, reason, holders)

    def join(self, request: Request, fit: Fit, awaits: Iterable[str | None] = ()) -> None:
        """Have later requests leave room for one that waits, but those of whom it waits for."""
        if self.ahead or self.reading.exclusive:
            self._slack = 0
        elif fit.shortfall:
            self._slack = self.totals.surplus(fit.shortfall)
        else:
            self._slack = self.free - fit.size
        for holding in fit.holders:
            self._awaited.add(holding.id)
        if awaits:
            self._awaited.update(awaits)
        if fit.size > self._beside_waiters:
            self._awaited.update(self._held_by_waiters)
        self.ahead.append(request)
        self._wanted += fit.size

    def _at_work(self, beside: str | None) -> tuple[Holding, ...]:
        """Return the user's busy holders, but for those that wait themselves."""
        return tuple(
            holding
            for holding in (*self.reading.holdings, *self.reading.starting)
            if holding.state == "busy" and not holding.is_other_user
            if holding.id != beside and holding.id not in self._held_by_waiters
        )


def reserve_all(
    queues: Mapping[str, GpuQueue],
    reserved: Iterable[tuple[str, Request, int]],
    allocations: Iterable[Request],
) -> None:
    """Take reservations off their GPUs' free memory. ``allocations`` are those that wait, in order.

    A cell that waits in an allocation keeps its room only if that lets it go on. Otherwise it would
    sit on what another cell needs to end. The room may have proved too little, or it may be gone:
    taken by a program that does not ask, or granted twice while a Hub was silent.
    """
    wanted: dict[str | None, Counter[str]] = defaultdict(Counter)
    for allocation in allocations:
        wanted[allocation.holder] |= Counter(allocation.sizes)
    kept: dict[str | None, dict[str, list[tuple[Request, int]]]] = defaultdict(dict)
    for gpu, request, size in reserved:
        if request.kind in _KEPT_KINDS and request.holder and request.holder in wanted:
            kept[request.holder].setdefault(gpu, []).append((request, size))
        else:
            queues[gpu].reserve(request, size)

    for holder, sizes in wanted.items():
        is_held_up = any(gpu in queues and sizes[gpu] > queues[gpu].free for gpu in sizes)
        for gpu, own in kept[holder].items():
            queue = queues[gpu]
            if gpu in sizes:
                keeps = sizes[gpu] <= min(sum(size for _, size in own), queue.free)
            else:  # It waits for another GPU, so only an allocation here can be in a cycle with it.
                keeps = not (is_held_up and any(gpu in others for others in wanted.values()))
            for request, size in own if keeps else ():
                queue.reserve(request, min(size, max(queue.free, 0)))


def fits_of(request: Request, queues: Mapping[str, GpuQueue]) -> list[Fit]:
    """Return how a request stands on the GPUs that decide for it, with the closest obstacle first.

    It may go if the first has no ``reason``. The list is empty if a GPU that it needs is unknown.
    """
    fits = [queues[gpu].fit(request) for gpu in request.sizes if gpu in queues]
    if len(fits) < len(request.sizes) and not request.takes_any_gpu:
        return []
    if len(fits) < 2:
        return fits
    too_large = [fit for fit in fits if fit.reason == "too_large"]
    if too_large and (len(too_large) == len(fits) or not request.takes_any_gpu):
        return too_large
    fitting = [fit for fit in fits if not fit.reason]
    if fitting and request.takes_any_gpu:
        return [max(fitting, key=_freeness)]
    blocked = [fit for fit in fits if fit.reason and fit.reason != "too_large"]
    return sorted(blocked, key=_SHORTFALL) + sorted(fitting, key=_SHORTFALL)


def as_queued(request: Request, fit: Fit, reason: Reason) -> Queued:
    """Return the answer to a request that has to wait there."""
    ahead = fit.queue.ahead
    place = None if reason == "too_large" else len(ahead) + 1
    after = ahead[-1].label if ahead else ""
    return Queued(request.id, reason, fit.queue.gpu, place, fit.shortfall, fit.holders, after)


def _freeness(fit: Fit) -> tuple[int, int, int]:
    return fit.queue.free, -fit.queue.reading.load, -fit.queue.reading.index


def _at_most(holding: Holding) -> int:
    return holding.bytes + holding.hidden
