"""Makes room for a request that lacks it, or works out why that cannot be done."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from ...model import CONTEXT_BYTES
from . import evictions, uplink
from .context import Context
from .messages import Reason, Request
from .picture import Picture
from .planner import Fit, GpuQueue, Totals
from .state import Entry


class RoomMaker:
    """For one pass over the queue of some GPUs. ``waiting`` is that queue."""

    def __init__(
        self, context: Context, pictures: Mapping[str, Picture], waiting: Sequence[Request]
    ) -> None:
        self._context, self._pictures = context, pictures
        #: The holders that wait in the middle of a cell, and so give nothing back meanwhile.
        self.stalled = {r.holder for r in waiting if r.kind in ("allocation", "growth")}
        self._beside_stalled = {gpu: _beside(one, self.stalled) for gpu, one in pictures.items()}
        self._evicting = {eviction.gpu for eviction in context.state.evictions.values()}
        self._evicting.update(gpu for gpu, picture in pictures.items() if picture.is_evicting)
        #: The most that evictions could free, by GPU, the host's RAM and who is left out.
        self._evictable: dict[tuple[str, float, str | None], int] = {}
        #: By GPU, the latest poll that has a reading and that all who take turns have answered.
        self.answered = {
            gpu: min(picture.poll, context.answered_poll(gpu)) for gpu, picture in pictures.items()
        }
        self._oldest_answer = min(self.answered.values(), default=0)
        self._has_options = any(picture.has_options for picture in pictures.values())

    def make_room(self, entry: Entry, fits: Sequence[Fit]) -> Reason:
        """Evict for a request if that is enough, and return why it waits."""
        request, state = entry.request, self._context.state
        if not request.may_evict:
            return "busy"
        short = [fit for fit in fits if fit.reason == "busy"]
        # Its own report has its options, and the host's RAM.
        own_poll = state.connections[entry.connection].report.poll
        is_all_read = not self._evicting and min(own_poll, self._oldest_answer) == state.poll
        if not is_all_read and (reason := self._why_unsettled(entry, short, own_poll)):
            return reason
        if self._has_options and any(self._evict(entry, fit) for fit in short):
            return "evicting"
        could_be_met = any if request.takes_any_gpu else all
        if not could_be_met(self._could_be_met(entry, fit) for fit in short):
            if any(self._context.is_answer_due(fit.queue.gpu) for fit in short):
                return "reading"
            return "stuck" if self._may_park(entry) else "limit"
        ends_deadlock = request.kind == "allocation" and request.id == self._deadlock_victim
        return "deadlock" if ends_deadlock else "busy"

    def needs_no_other_user(self, entry: Entry, fit: Fit) -> bool:
        """Return whether the end of the user's own work and their own evictions would be enough."""
        request, gpu, totals = entry.request, fit.queue.gpu, fit.queue.totals
        picture = self._pictures[gpu]
        rest = fit.size - _beside(picture, {request.holder, *_not_own(totals)})
        return self._could_evict(request, gpu, picture, rest)

    def lacks_only_host_ram(self, entry: Entry, fit: Fit) -> bool:
        """Return whether a request that is stuck could be met if parks might take any host RAM."""
        return self._could_be_met(entry, fit, math.inf)

    def share_of(self, entry: Entry, queue: GpuQueue) -> int | None:
        """Return what a holder could have if idle ones made room, once that can be told."""
        holder, gpu = entry.request.holder, queue.gpu
        if gpu in self._evicting or self.answered[gpu] < entry.poll:
            return None
        shared = self._pictures[gpu].shared
        choices = shared.most_of(shared.most(holder), {holder}, self._host_bytes(entry, gpu))
        return queue.room_for(holder) + sum(choice.option.frees for choice in choices)

    def needs_stalled(self, request: Request, also: str | None = None) -> bool:
        """Return whether a request needs the memory of holders that wait themselves, or ``also``'s.

        Such a request must not hold them back, or all of them would wait for ever.
        """
        lacking, has_no_help = [], uplink.is_given_up_there(self._context, request)
        for gpu, size in request.sizes.items():
            if picture := self._pictures.get(gpu):
                rest = size - self._beside_stalled[gpu]
                if has_no_help:  # What looks from here like others' work is not going to end.
                    rest = size - _beside(picture, {*self.stalled, *_not_own(picture.totals)})
                if also not in self.stalled:
                    rest += picture.totals.working.get(also, 0)
                is_short = not self._could_evict(request, gpu, picture, rest)
                lacking.append(is_short and self._is_settled(gpu))
        return all(lacking) if request.takes_any_gpu else any(lacking)

    def _could_evict(self, request: Request, gpu: str, picture: Picture, size: int) -> bool:
        """Return whether evictions for a request could free that much, within the host's RAM."""
        shared = picture.shared
        if not 0 < size <= shared.most(request.holder):
            return size <= 0
        host_bytes = self._host_bytes(self._context.state.entries[request.id], gpu)
        own = request.holder if request.holder in shared.connection_of else None
        if (key := (gpu, host_bytes, own)) not in self._evictable:
            choices = shared.most_of(shared.most(own), {own}, host_bytes)
            self._evictable[key] = sum(choice.option.frees for choice in choices)
        return size <= self._evictable[key]

    def _why_unsettled(self, entry: Entry, fits: Sequence[Fit], own_poll: int) -> Reason | None:
        """Return what has to pass on those GPUs before anybody is evicted or denied."""
        for gpu in (fit.queue.gpu for fit in fits):
            if gpu in self._evicting:
                return "evicting"
            needed_poll = max(entry.poll, self._context.state.evicted_polls.get(gpu, 0))
            if min(own_poll, self.answered[gpu]) < needed_poll:
                return "reading"
        return None

    def _is_settled(self, gpu: str) -> bool:
        is_read = self.answered[gpu] >= self._context.state.polls.get(gpu, 0)
        return is_read and gpu not in self._evicting

    def _evict(self, entry: Entry, fit: Fit) -> bool:
        """Start the evictions that would make a request fit one GPU, if there are any."""
        context, request, queue = self._context, entry.request, fit.queue
        if queue.restore and request.has_place:
            return False
        may_be_less = request.in_part or queue.reading.exclusive
        connection = context.state.connections[entry.connection]
        for among in self._pictures[queue.gpu].candidates_for(connection):
            most = among.most(request.holder)
            if most and (may_be_less or fit.shortfall <= most):
                spared = {request.holder, *self._going_first(request, queue), *queue.about_to_run()}
                choose = among.most_of if request.in_part else among.enough_for
                if choices := choose(fit.shortfall, spared, self._host_bytes(entry, queue.gpu)):
                    evictions.start_for(context, entry, queue.gpu, choices, among)
                    self._evicting.add(queue.gpu)
                    return True
        return False

    def _going_first(self, request: Request, queue: GpuQueue) -> list[str | None]:
        """Return the holders before it in the queue, which would only come back if evicted.

        Not so those that cannot go before the stalled holders have finished. A Hub that has given
        up on one of these takes it for working, and may have them wait for it.
        """
        if request.holder in self.stalled and uplink.is_given_up_there(self._context, request):
            return []
        return [other.holder for other in queue.ahead if not self.needs_stalled(other)]

    def _could_be_met(self, entry: Entry, fit: Fit, host_bytes: float | None = None) -> bool:
        """Return whether a request would fit a GPU once all work there has ended."""
        holder, gpu, totals = entry.request.holder, fit.queue.gpu, fit.queue.totals
        working = totals.working_bytes - totals.working.get(holder, 0)
        if totals.reading.exclusive:
            return working > 0 or not totals.by_id.keys() - {holder}
        if (rest := fit.size - totals.reading.free - working) <= 0:
            return True
        shared = self._pictures[gpu].shared
        # The host's RAM is judged at the front, which one that the others wait for never reaches.
        ahead = fit.queue.ahead
        if ahead and not (holder in self.stalled and any(map(self.needs_stalled, ahead))):
            return rest <= shared.most(holder)
        return bool(shared.enough_for(rest, {holder}, host_bytes or self._host_bytes(entry, gpu)))

    @cached_property
    def _deadlock_victim(self) -> str | None:
        """The id of the request that has to fail, if some each hold what another of them needs.

        That falls to the youngest that has more than a context where the others wait.
        """
        context = self._context
        waiting = (entry for entry in context.state.entries.values() if entry.is_waiting)
        # Also those on other GPUs, since a holder may have memory on several.
        in_order = context.in_order(e for e in waiting if e.request.kind == "allocation")
        stuck = self._never_met(in_order)
        if len(stuck) < 2:
            return None

        def is_in_the_way(request: Request) -> bool:
            gpus = {gpu for other in stuck if other is not request for gpu in other.sizes}
            pictures = filter(None, map(context.picture, gpus))
            held = (picture.totals.working.get(request.holder, 0) for picture in pictures)
            return any(size > CONTEXT_BYTES for size in held)

        return next(filter(is_in_the_way, reversed(stuck)), stuck[-1]).id

    def _never_met(self, entries: list[Entry]) -> list[Request]:
        """Return the allocations that would still wait after all that can go on have finished."""
        while len(entries) > 1:
            holders = {entry.request.holder for entry in entries}
            room: dict[str, int] = {}
            left = []
            for entry in entries:
                for gpu, size in entry.request.sizes.items():
                    picture = self._context.picture(gpu)
                    if not picture or picture.poll < entry.poll or self._is_evicting(gpu, picture):
                        break
                    if gpu not in room:
                        room[gpu] = _beside(picture, holders)
                    if not self._could_evict(entry.request, gpu, picture, size - room[gpu]):
                        left.append(entry)
                        break
            if len(left) == len(entries):
                break
            entries = left
        return [entry.request for entry in entries]

    def _is_evicting(self, gpu: str, picture: Picture) -> bool:
        is_unread = picture.poll < self._context.state.evicted_polls.get(gpu, 0)
        return gpu in self._evicting or picture.is_evicting or is_unread

    def _may_park(self, entry: Entry) -> bool:
        context = self._context
        return context.policy.may_park_for(context.state.connections[entry.connection], context.now)

    def _host_bytes(self, entry: Entry, gpu: str) -> float:
        """Return the host RAM that parks for a request may take."""
        context = self._context
        if not self._may_park(entry):
            return 0
        # A kernel that is about to resume does not count, or two could never change places.
        parked = sum(
            size
            for connection in context.seen_by(gpu)
            for holder, size in connection.report.parked.items()
            if holder != entry.request.holder
        )
        asker = context.state.connections[entry.connection].report
        return context.policy.host_bytes(asker, parked)


def _not_own(totals: Totals) -> list[str | None]:
    """Return the holders that may be working, and are not the user's own kernels."""
    return [holder for holder in totals.working if not totals.by_id[holder].is_own]


def _beside(picture: Picture, stalled: Collection[str | None]) -> int:
    """Return what is free on a GPU once all work has ended, but for that of these holders."""
    totals = picture.totals
    kept = sum(totals.working.get(holder, 0) for holder in stalled)
    return totals.reading.free + totals.working_bytes - kept
