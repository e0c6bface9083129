"""The scheduler: one entry point that turns events into commands."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain

from msgspec.structs import replace

from . import evictions, replies, reservations, statuses, uplink
from .context import Context
from .decisions import Decisions
from .events import Command, Connected, Disconnected, Event, Exited, Received, Tick
from .messages import (
    LEASE_SECONDS,
    Cancel,
    Deny,
    Down,
    Evicted,
    Grant,
    Queued,
    Report,
    Request,
    Up,
)
from .policy import Policy
from .state import Connection, Entry, SchedulerState


class Scheduler:
    """Owns the queue, the reservations and the evictions, for one user or for a whole Hub.

    It does no I/O and reads no clock, so the same events always give the same commands. Its host
    sends a ``Tick`` at least once a second unless ``state.is_idle``.
    """

    def __init__(self, policy: Policy | None = None, state: SchedulerState | None = None) -> None:
        self.state = state or SchedulerState()
        self._context = Context(self.state, policy or Policy())

    def handle(self, event: Event, now: float) -> list[Command]:
        """Take in one event, and return what has to be sent and logged."""
        context = self._context
        context.now, context.commands = now, []
        match event:
            case Connected():
                self._connect(event)
            case Received(connection, message):
                self._receive(connection, message)
            case Disconnected(connection):
                self._disconnect(connection)
            case Exited(request_id):
                reservations.end(context, request_id)
            case Tick():
                self._expire()
        if context.changed or context.to_tell:
            self._plan_and_tell()
        elif isinstance(event, Tick):
            uplink.flush(context)
        return context.commands

    def snapshot(self) -> SchedulerState:
        """Return the state, from which a new scheduler would go on exactly as this one does."""
        self._context.forget_pictures()
        return self.state

    def waiting(self) -> list[Entry]:
        """Return the requests that wait, in the order of the queue."""
        return self._context.in_order(e for e in self.state.entries.values() if e.is_waiting)

    def _connect(self, event: Connected) -> None:
        context = self._context
        if event.is_uplink:
            uplink.connect(context, event.connection)
        else:
            # One user's processes share a clock, so a slow connection must not make it differ.
            offset = context.now - event.clock if context.policy.is_shared else 0
            connection = Connection(event.connection, context.now, event.user, offset)
            self.state.connections[event.connection] = connection
        if not context.policy.is_shared:
            context.touch(self.state.polls)

    def _disconnect(self, number: int) -> None:
        context, state = self._context, self.state
        if number in state.uplink.connections:
            uplink.disconnect(context, number)
        elif connection := state.connections.get(number):
            for entry in [entry for entry in state.entries.values() if entry.connection == number]:
                if not self._outlasts_connection(entry):
                    self._remove(entry)
            for eviction in [one for one in state.evictions.values() if one.connection == number]:
                evictions.finish(context, eviction, "refused")
            context.unindex(connection)
            del state.connections[number]

    def _outlasts_connection(self, entry: Entry) -> bool:
        """Return whether it is the reservation of a client that has become its command."""
        is_command = entry.request.process is not None and not self._context.policy.is_shared
        return entry.request.granted and is_command

    def _receive(self, number: int, message: Up | Down) -> None:
        context, state = self._context, self.state
        if state.uplink.connections[:1] == [number] and isinstance(message, Down):
            uplink.receive(context, message)
        if (connection := state.connections.get(number)) is None:
            return
        connection.heard_at = context.now
        match message:
            case Request():
                self._on_request(connection, message)
            case Report():
                self._on_report(connection, message)
            case Cancel(key) if (entry := state.entries.get(key)) and entry.connection == number:
                self._remove(entry)
            case Evicted(key) if (one := state.evictions.get(key)) and one.connection == number:
                evictions.finish(context, one, message.outcome)

    def _on_request(self, connection: Connection, request: Request) -> None:
        context, entry = self._context, self.state.entries.get(request.id)
        if entry is None:
            self._add(connection, request)
            return
        if entry.connection != connection.id and entry.connection in self.state.connections:
            return
        entry.connection = connection.id  # A command's reservation outlasts its first connection.
        entry.heard_at = context.now
        if request.granted and entry.is_waiting:  # Its own scheduler has gone on without the Hub.
            entry.request = request
            reservations.reserve(context, entry, request.sizes)
        elif entry.is_waiting and request != entry.request:
            context.touch(entry.request.sizes)
            has_other_gpus = request.sizes.keys() != entry.request.sizes.keys()
            if has_other_gpus or request.ready != entry.request.ready:
                entry.poll = context.poll(request.sizes)
            entry.request = request
        else:
            reservations.update(context, entry, request)
        if entry.reply:
            context.send(connection.id, entry.reply)
        context.send(connection.id, connection.status)

    def _add(self, connection: Connection, request: Request) -> None:
        context, state, now = self._context, self.state, self._context.now
        count = sum(entry.connection == connection.id for entry in state.entries.values())
        if count >= context.policy.most_requests:
            context.send(connection.id, Deny(request.id, "limit"))
            return
        since = min(request.since + connection.clock_offset, now)
        entry = state.entries[request.id] = Entry(request, connection.id, since, now, now)
        if request.kind == "growth":  # It needs no reading unless somebody else is there.
            context.touch(request.sizes)
        else:
            entry.poll = context.poll(request.sizes)
            if request.sizes and not request.granted:
                replies.queue(context, entry, Queued(request.id, "reading"))
        # An earlier scheduler may have granted it, or on a Hub the user's own.
        if request.granted or not request.sizes:
            reservations.reserve(context, entry, request.sizes)

    def _on_report(self, connection: Connection, report: Report) -> None:
        context = self._context
        if report.poll < connection.report.poll:
            return
        context.unindex(connection)
        connection.report = replace(report, poll=min(report.poll, self.state.poll))
        connection.reported_at = context.now
        if report.poll >= connection.status.poll:
            connection.unanswered = None
        elif connection.unanswered and report.poll >= connection.unanswered[0]:
            connection.unanswered = connection.status.poll, context.now
        context.index(connection)
        own = [entry for entry in self.state.entries.values() if entry.connection == connection.id]
        # It may not have been able to read these.
        context.touch(chain.from_iterable(entry.request.sizes for entry in own))

    def _remove(self, entry: Entry) -> None:
        context, request = self._context, entry.request
        if entry.is_waiting and (entry.logged or entry.evictions):
            context.log(entry, Cancel(request.id))
        del self.state.entries[request.id]
        waiting = (other for other in self.state.entries.values() if other.is_waiting)
        others_wait = any(request.sizes.keys() & other.request.sizes.keys() for other in waiting)
        if request.kind == "growth" or not others_wait:
            context.touch(request.sizes)
        else:  # They go on when the reading comes, which they would need anyway.
            context.poll(request.sizes)
        reservations.end(context, request.id)
        uplink.withdraw(context, entry)

    def _expire(self) -> None:
        context, state = self._context, self.state
        reservations.expire(context)
        evictions.expire(context)
        for entry in list(state.entries.values()):
            request = entry.request
            if self._outlasts_connection(entry):
                is_over = not request.sizes
            elif request.by_driver and isinstance(entry.reply, Grant) and request.sizes:
                is_over = False  # The driver goes on restoring while its guard is stopped.
            else:
                is_over = context.now - entry.heard_at > LEASE_SECONDS
            if is_over:
                self._remove(entry)
        waiting = [entry for entry in state.entries.values() if entry.is_waiting]
        # A report brings a new plan anyway, so only what time alone can change needs one here.
        calm = {gpu for entry in waiting for gpu in entry.request.sizes}
        calm.difference_update(g for e in waiting if not self._is_calm(e) for g in e.request.sizes)
        if state.uplink.connections:  # The Hub may fall silent.
            calm.clear()
        gpus = [*state.polls, *(gpu for entry in waiting for gpu in entry.request.sizes)]
        context.touch((gpu for gpu in gpus if gpu not in calm), forget_pictures=True)

    def _is_calm(self, entry: Entry) -> bool:
        """Return whether a request has been planned, and its client keeps reporting."""
        connection = self.state.connections[entry.connection]
        is_reporting = self._context.now - connection.reported_at < 1 and not connection.unanswered
        is_planned = isinstance(entry.reply, Queued) and entry.reply.reason != "reading"
        return is_planned and is_reporting

    def _plan_and_tell(self) -> None:
        """Decide for the requests on the GPUs that have changed, and pass the news on."""
        context = self._context
        waiting = [entry for entry in self.state.entries.values() if entry.is_waiting]
        if context.changed:
            gpus = _linked_to(context.changed, waiting)
            reservations.follow_use(context, gpus)
            there = [entry for entry in waiting if not gpus.keys().isdisjoint(entry.request.sizes)]
            Decisions(context, gpus, context.in_order(there)).make()
            waiting = [entry for entry in waiting if isinstance(entry.reply, Queued)]
            self._tidy(gpus, waiting)
            context.to_tell |= gpus
        if context.policy.is_shared:
            statuses.tell_users(context, context.to_tell)
        else:
            statuses.tell_one_user(context, context.in_order(waiting))
        context.changed, context.to_tell = {}, {}
        uplink.flush(context)

    def _tidy(self, gpus: Collection[str], waiting: Sequence[Entry]) -> None:
        """Forget ended reservations that no request can be misled by, and GPUs that are left."""
        context, state = self._context, self.state
        in_use = {gpu for entry in waiting for gpu in entry.request.sizes}
        for key, reservation in list(state.reservations.items()):
            if (ended := reservation.ended_poll) is not None:
                pictures = map(context.picture, in_use.intersection(reservation.granted))
                if all(picture and picture.poll >= ended for picture in pictures):
                    del state.reservations[key]
        in_use.update(gpu for one in state.reservations.values() for gpu in one.granted)
        in_use.update(eviction.gpu for eviction in state.evictions.values())
        for gpu in set(gpus).difference(in_use, state.uplink.status.wanted):
            context.forget_gpu(gpu)


def _linked_to(changed: Collection[str], waiting: Sequence[Entry]) -> dict[str, None]:
    """Return the GPUs that have to be planned together, since requests wait for several."""
    gpus = dict.fromkeys(changed)
    links = [entry.request.sizes.keys() for entry in waiting if len(entry.request.sizes) > 1]
    while more := [one for one in links if not (one <= gpus.keys() or one.isdisjoint(gpus))]:
        gpus.update((gpu, None) for one in more for gpu in one)
    return gpus
