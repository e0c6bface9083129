"""Goes through the queue of some GPUs, and decides what each request gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile

from msgspec.structs import replace

from . import growth, replies, reservations, uplink
from .context import Context
from .messages import HOPELESS, PASSING, Grant, Queued, Reason, Request, Sizes
from .planner import Fit, GpuQueue, as_queued, fits_of, reserve_all
from .room import RoomMaker
from .state import Entry

#: What a request waits for, or else what it is granted.
_Outcome = Queued | Sizes
#: A Hub's other users have nothing to do with these.
_OWN_REASONS = (*PASSING, "quiet", "too_large", "deadlock")


class Decisions:
    """One pass over the queue. ``entries`` are all that wait for these GPUs, in order."""

    def __init__(self, context: Context, gpus: Collection[str], entries: Sequence[Entry]) -> None:
        self._context, self._entries, state = context, entries, context.state
        self._pictures = {gpu: picture for gpu in gpus if (picture := context.picture(gpu))}
        waiting = [entry.request for entry in entries if entry.request.has_place]
        ready = [request.holder for request in waiting if request.ready and request.holder]
        allocations = [request for request in waiting if request.kind == "allocation"]
        self._queues = {gpu: GpuQueue(one.totals, ready) for gpu, one in self._pictures.items()}
        reserved = (
            (gpu, request, size)
            for gpu, picture in self._pictures.items()
            for request, size in reservations.counted_on(context, gpu, picture)
        )
        reserve_all(self._queues, reserved, allocations)
        room = self._room = RoomMaker(context, self._pictures, waiting)
        #: By GPU, the latest poll whose reading is believed. The first of a Hub's users may lie.
        self._read = {gpu: picture.poll for gpu, picture in self._pictures.items()}
        self._read = room.answered if context.policy.is_shared else self._read
        self._oldest_read = min(self._read.values(), default=0)
        blocked = {request.holder for request in allocations if self._lets_jobs_pass(request)}
        self._growers = growth.Growers(state.entries.values(), blocked)
        self._waiting_to_grow: Counter[str] = Counter()
        # Where nobody takes turns, people make room, and do so for the first in the queue.
        self._skips_hopeless = context.policy.is_shared or any(
            connection.report.takes_turns for connection in state.connections.values()
        )

    def make(self) -> None:
        """Grant, queue or deny each request."""
        for entry in self._entries:
            kind = entry.request.kind
            fits = [] if kind == "growth" else fits_of(entry.request, self._queues)
            if self._context.now < self._context.state.opens_at:
                outcome: _Outcome = Queued(entry.request.id, "reading")
            elif kind == "growth":
                outcome = self._decide_growth(entry)
            elif unread := self._unread(entry, fits):
                outcome = unread
            elif kind == "share":
                outcome = self._decide_share(entry, fits[0].queue)
            else:
                outcome = self._decide(entry, fits)
            if isinstance(outcome, Queued):
                self._keep_waiting(entry, fits, outcome)
            else:
                self._grant(entry, outcome)

    def _unread(self, entry: Entry, fits: list[Fit]) -> Queued | None:
        """Return the answer to a request whose GPUs have not been read since it was made."""
        is_read = entry.poll <= self._oldest_read
        if fits and (is_read or all(self._read[fit.queue.gpu] >= entry.poll for fit in fits)):
            return None
        request, report = entry.request, self._context.state.connections[entry.connection].report
        was_read = [any(r.uuid == gpu for r in report.readings) for gpu in request.sizes]
        is_readable = any(was_read) if request.takes_any_gpu else all(was_read)
        reason: Reason = "reading" if is_readable or report.poll < entry.poll else "no_reading"
        return as_queued(request, fits[0], reason) if fits else Queued(request.id, reason)

    def _decide(self, entry: Entry, fits: list[Fit]) -> _Outcome:
        request, fit = entry.request, fits[0]
        if not request.ready:
            return as_queued(request, fit, fit.reason or "not_ready")
        if fit.reason != "too_large" and (other := self._growers.before(entry)):
            return growth.behind(request, other, len(fit.queue.ahead) + 1)
        reason = self._room.make_room(entry, fits) if fit.reason == "busy" else fit.reason
        queued = as_queued(request, fit, reason) if reason else None
        if queued and reason == "stuck" and self._room.lacks_only_host_ram(entry, fit):
            queued = replace(queued, lacks_host_ram=True)
        if self._context.state.uplink.connections:
            return self._with_hub(entry, fits, queued)
        return queued or _sizes(fits)

    def _decide_growth(self, entry: Entry) -> _Outcome:
        context, request = self._context, entry.request
        gpu = next(iter(request.sizes))
        ahead = self._queues[gpu].ahead if gpu in self._queues else []
        others = (other for other in ahead if other.holder != request.holder)
        # A request that needs this job to end also holds back all that come after it.
        earlier = takewhile(lambda other: not self._lets_jobs_pass(other), others)
        place = len(ahead) + self._waiting_to_grow[gpu] + 1
        if other := self._growers.before(entry) or next(earlier, None):
            entry.poll = entry.poll or context.poll(request.sizes)
            self._waiting_to_grow[gpu] += 1
            return growth.behind(request, other, place)
        word = uplink.ask(context, entry, fits=True)
        if word is None or isinstance(word, Grant):
            return request.sizes
        reason: Reason = "reading" if word.reason in PASSING else "growth"
        return uplink.with_hubs_place(Queued(request.id, reason, gpu, place), word)

    def _decide_share(self, entry: Entry, queue: GpuQueue) -> _Outcome:
        share = self._room.share_of(entry, queue)
        word = None if share is None else uplink.ask(self._context, entry, fits=False)
        if share is None or isinstance(word, Queued):
            return Queued(entry.request.id, "reading")
        return {queue.gpu: word.sizes.get(queue.gpu, 0) if isinstance(word, Grant) else share}

    def _with_hub(self, entry: Entry, fits: list[Fit], queued: Queued | None) -> _Outcome:
        """Return what becomes of a request, given this scheduler's answer and the Hub's."""
        request = entry.request
        own = queued if queued and queued.reason in _OWN_REASONS else None
        if own and not entry.forwarded:
            return own
        word = uplink.ask(self._context, entry, fits=queued is None)
        if word is None:
            return queued or _sizes(fits)
        if isinstance(word, Grant):
            if request.takes_any_gpu:
                there = {gpu: request.sizes.get(gpu, 0) for gpu in word.sizes}
                fits = fits_of(replace(request, sizes=there), self._queues) or fits
            if queued is None and not fits[0].reason:
                return _sizes(fits)
            return own or as_queued(request, fits[0], "reading")
        if queued is None:
            queued = as_queued(request, fits[0], word.reason if word.reason in PASSING else "hub")
        elif not (own or self._is_only_busy(entry, fits[0], queued, word.reason)):
            queued = replace(queued, reason=word.reason, lacks_host_ram=word.lacks_host_ram)
        return uplink.with_hubs_place(queued, word)

    def _is_only_busy(self, entry: Entry, fit: Fit, queued: Queued, hubs_reason: Reason) -> bool:
        """Return whether a request that the Hub gives up on will be met by its own user."""
        is_disputed = queued.reason == "busy" and hubs_reason in ("stuck", "limit")
        return is_disputed and self._room.needs_no_other_user(entry, fit)

    def _keep_waiting(self, entry: Entry, fits: list[Fit], queued: Queued) -> None:
        """Answer a request that does not go, and have later ones leave room for it."""
        context, request, room = self._context, entry.request, self._room
        if context.policy.is_shared and (queue := self._queues.get(queued.gpu or "")):
            owners = (context.state.entries[other.id].connection for other in queue.ahead)
            others = sum(owner != entry.connection for owner in owners)
            queued = replace(queued, others_ahead=others)
        replies.queue(context, entry, queued)
        is_skipped = queued.reason in (HOPELESS if self._skips_hopeless else ("too_large",))
        if fits and request.ready and request.has_place and entry.is_waiting and not is_skipped:
            awaits = self._stalled_that_pass(request) if room.stalled else ()
            if queued.reason == "growth":  # A budget can put the job that it waits for behind it.
                awaits = {*awaits, queued.holders[0].id} if queued.holders else awaits
            for fit in fits:
                fit.queue.join(request, fit, awaits)
            if self._growers.entries and queued.reason not in PASSING:
                self._stop_growth_after(entry)

    def _lets_jobs_pass(self, request: Request, also: str | None = None) -> bool:
        """Return whether a request that waits must not hold back stalled jobs, or ``also``'s.

        It may need them to end. On a Hub, only the Hub's scheduler knows which of other users' jobs
        wait too, so holding them back is left to it.
        """
        is_left_to_hub = uplink.is_queued_there(self._context, request)
        return is_left_to_hub or self._room.needs_stalled(request, also)

    def _stalled_that_pass(self, request: Request) -> Collection[str | None]:
        """Return the stalled holders whose allocations need not wait behind a request."""
        if self._room.needs_stalled(request):
            return self._room.stalled
        if not uplink.is_queued_there(self._context, request):
            return ()
        # What goes now or never is not forwarded, so the Hub could not hold it back.
        never_waits = {e.request.holder for e in self._entries if e.request.timeout == 0}
        return self._room.stalled - never_waits

    def _grant(self, entry: Entry, sizes: Sizes) -> None:
        replies.grant(self._context, entry, sizes)
        request = entry.request
        if reservation := self._context.state.reservations.get(request.id):
            for gpu, size in sizes.items():
                reservation.held_before[gpu] = self._pictures[gpu].held_by(request)
                self._queues[gpu].reserve(request, size)
        if request.kind == "growth":
            self._stop_growth_after(entry)
            self._growers.entries.append(entry)

    def _stop_growth_after(self, entry: Entry) -> None:
        """Have younger jobs ask again before they take more, unless the queue needs them to end."""
        request = entry.request
        queues = [self._queues[gpu] for gpu in request.sizes if gpu in self._queues]
        waiting = [] if request.granted else [other for queue in queues for other in queue.ahead]
        for younger in self._growers.after(entry):
            holder = younger.request.holder
            if not any(self._lets_jobs_pass(other, holder) for other in waiting):
                reservations.end(self._context, younger.request.id)
                self._growers.entries.remove(younger)


def _sizes(fits: Sequence[Fit]) -> Sizes:
    return {fit.queue.gpu: fit.size for fit in fits}
