"""Makes a user's scheduler a client of the Hub's, in the same messages.

The Hub can only hold a request back, or have other users make room for it. Room is still granted
here, by this machine's own reading. While the Hub is silent, requests are decided without it.
"""

from __future__ import annotations

from msgspec.structs import replace

from . import evictions, reservations
from .context import Context
from .events import Send
from .growth import is_growing
from .messages import (
    HOPELESS,
    REPEAT_SECONDS,
    SILENT_SECONDS,
    Cancel,
    Deny,
    Down,
    Evict,
    Evicted,
    Grant,
    Holding,
    Obstacle,
    Queued,
    Reading,
    Reply,
    Report,
    Request,
    Status,
    Up,
)
from .picture import Picture
from .state import Entry, Forwarded, Uplink

#: A Hub takes no more requests from one user's machine, nor holdings for one GPU.
MOST_REQUESTS, _MOST_HOLDINGS = 16, 50
#: For this long after the Hub's grant, a request that does not fit waits for a new reading.
_CATCH_UP_SECONDS = 2
#: The driver's parking is never used for another user.
_METHODS = ("release", "tensors")


def connect(context: Context, connection: int) -> None:
    """Take a connection to the Hub's scheduler into use, or keep it in reserve."""
    context.state.uplink.connections.append(connection)


def disconnect(context: Context, connection: int) -> None:
    """Begin anew with the next connection to the Hub, if there is one."""
    state = context.state
    in_use = state.uplink.connections[0]
    state.uplink.connections.remove(connection)
    if connection == in_use:
        context.touch(state.uplink.status.wanted)
        state.uplink = Uplink(state.uplink.connections)
        for entry in state.entries.values():
            entry.forwarded = None
            context.touch(entry.request.sizes)


def receive(context: Context, message: Down) -> None:
    """Handle a message from the Hub's scheduler."""
    state = context.state
    uplink, uplink.unanswered_since = state.uplink, None
    if isinstance(message, Status):
        context.touch((*uplink.status.wanted, *message.wanted, *uplink.report.sees))
        if message.poll > uplink.status.poll or {*message.wanted} - {*uplink.status.wanted}:
            uplink.poll = context.poll(message.wanted)
        uplink.status = message
    elif isinstance(message, Evict):
        _evict(context, message)
    elif (entry := state.entries.get(message.id)) and (forwarded := entry.forwarded):
        is_growth = entry.request.kind == "growth"
        if isinstance(message, Grant) and not isinstance(forwarded.reply, Grant):
            forwarded.replied_at = context.now
            if entry.request.has_place and not is_growth:
                entry.poll = context.poll(entry.request.sizes)
        if is_growth and isinstance(message, Grant) and not message.sizes:
            reservations.end(context, message.id)
        forwarded.reply = message
        context.touch(entry.request.sizes)
    else:
        _send(context, Cancel(message.id))


def ask(context: Context, entry: Entry, *, fits: bool) -> Reply | None:
    """Forward a request, and return the Hub's word on it. ``None`` leaves it to this scheduler."""
    request, uplink = entry.request, context.state.uplink
    # What goes now or never takes room that is free, and an estimate that fits needs nothing.
    is_shut = not request.sizes.keys().isdisjoint(uplink.status.restoring)
    skips_hub = request.timeout == 0 and (request.has_place or (fits and not is_shut))
    if not uplink.connections or (skips_hub and not entry.forwarded):
        return None
    if not (entry.forwarded or _forward(context, entry)) or _is_silent(context):
        return None
    assert entry.forwarded
    reply = entry.forwarded.reply or Queued(request.id, "reading")
    if isinstance(reply, Grant):
        if context.now - entry.forwarded.replied_at < _CATCH_UP_SECONDS:
            return reply
        if not fits:  # The room has gone to somebody who did not ask.
            withdraw(context, entry)
            _forward(context, entry)
        return None if fits else Queued(request.id, "reading")
    # What fits is never given up on others' figures.
    return None if fits and (isinstance(reply, Deny) or reply.reason in HOPELESS) else reply


def is_queued_there(context: Context, request: Request) -> bool:
    """Return whether the Hub's scheduler keeps a request waiting, and later ones behind it."""
    obstacle = _obstacle(context, request)
    return isinstance(obstacle, Queued) and obstacle.reason not in HOPELESS


def is_given_up_there(context: Context, request: Request) -> bool:
    """Return whether the Hub's scheduler sees no way to meet a request."""
    obstacle = _obstacle(context, request)
    return obstacle is not None and obstacle.reason in HOPELESS


def _obstacle(context: Context, request: Request) -> Obstacle | None:
    forwarded = context.state.entries[request.id].forwarded
    reply = forwarded and forwarded.reply
    return reply if isinstance(reply, Obstacle) and not _is_silent(context) else None


def with_hubs_place(queued: Queued, word: Obstacle) -> Queued:
    """Return a request's answer with its place among other users' requests."""
    place = queued.place and queued.place + word.others_ahead
    return replace(queued, place=place, others_ahead=word.others_ahead)


def withdraw(context: Context, entry: Entry) -> None:
    """Take a request out of the Hub's queue."""
    if entry.forwarded:
        if entry.is_waiting:
            evictions.credit_hubs(entry)
        entry.forwarded = None
        _send(context, Cancel(entry.request.id))


def flush(context: Context) -> None:
    """Send the Hub what has changed, and repeat what is due."""
    state, now = context.state, context.now
    if not state.uplink.connections:
        return
    for entry in state.entries.values():
        request, forwarded = entry.request, entry.forwarded
        is_reserved = request.granted and request.id in state.reservations and request.sizes
        if not (
            is_reserved or is_growing(entry) or (forwarded and entry.is_waiting and request.ready)
        ):
            withdraw(context, entry)
        elif (
            forwarded is None
            or forwarded.request != _for_hub(request)
            or now - forwarded.sent_at >= REPEAT_SECONDS
        ):
            _forward(context, entry)
    report = _report(context)
    is_needed = report.readings or any(entry.forwarded for entry in state.entries.values())
    is_due = is_needed and now - state.uplink.reported_at >= REPEAT_SECONDS
    if is_due or replace(report, ram=state.uplink.report.ram) != state.uplink.report:
        state.uplink.report, state.uplink.reported_at = report, now
        _send(context, report)


def _forward(context: Context, entry: Entry) -> bool:
    state, request = context.state, _for_hub(entry.request)
    if entry.forwarded:
        entry.forwarded.request, entry.forwarded.sent_at = request, context.now
    elif sum(bool(other.forwarded) for other in state.entries.values()) < MOST_REQUESTS:
        entry.forwarded = Forwarded(request, context.now)
    else:
        return False
    if state.uplink.unanswered_since is None:
        state.uplink.unanswered_since = context.now
    _send(context, request)
    return True


def _for_hub(request: Request) -> Request:
    """Return a request without the names that must not leave the user's server."""
    timeout = None if request.has_place else 0
    return replace(
        request, label="", kernel_id=None, process=None, timeout=timeout, needs_quiet=False
    )


def _report(context: Context) -> Report:
    """Return all of the user's reports as one. It answers the Hub's poll once they all have."""
    state = context.state
    uplink, reports = state.uplink, [connection.report for connection in state.connections.values()]
    wanted = {gpu: picture for gpu in uplink.status.wanted if (picture := context.picture(gpu))}
    is_answered = all(
        min(picture.poll, context.answered_poll(gpu)) >= uplink.poll
        for gpu, picture in wanted.items()
    )
    have_all_tried = bool(reports) and all(report.poll >= uplink.poll for report in reports)
    newest = max(reports, key=lambda report: report.poll, default=Report())
    parked = {key: size for report in reports for key, size in report.parked.items()}
    resuming = {entry.request.holder for entry in state.entries.values()}
    host_bytes = context.policy.host_bytes(newest, sum(parked[k] for k in parked.keys() - resuming))
    return Report(
        poll=uplink.status.poll
        if is_answered and (wanted or have_all_tried)
        else uplink.report.poll,
        sees=tuple(sorted({gpu for report in reports for gpu in report.sees})),
        readings=tuple(_reading(picture, host_bytes) for picture in wanted.values()),
        takes_turns=any(report.takes_turns for report in reports),
        ram=newest.ram,
        parked=parked,
        newcomers=tuple(sorted({gpu for report in reports for gpu in report.newcomers})),
    )


def _reading(picture: Picture, host_bytes: float) -> Reading:
    def for_hub(holding: Holding) -> Holding:
        allowed = (o for o in holding.options if o.method in _METHODS)
        options = tuple(o for o in allowed if o.host_bytes <= max(host_bytes, 0))
        return Holding(
            holding.id,
            holding.bytes,
            # What makes room for its own user is about to be free, or about to be busy.
            "busy" if holding.is_evicting else holding.state,
            hidden=holding.hidden,
            cache=holding.cache,
            last_used=holding.last_used,
            options=options,
            is_own=True,
            is_evicting=holding.is_evicting,
        )

    largest = sorted(picture.own_holdings, key=lambda holding: -holding.bytes)[:_MOST_HOLDINGS]
    reading = picture.totals.reading
    rest = sum(h.bytes for h in reading.holdings) - sum(h.bytes for h in largest)
    return replace(
        reading, holdings=(*map(for_hub, largest), Holding("rest", rest)), taken={}, starting=()
    )


def _evict(context: Context, evict: Evict) -> None:
    """Pass the Hub's eviction on, but only by a method that is on offer now."""
    if evict.id in context.state.evictions:
        return
    for connection in context.state.connections.values():
        for reading in connection.report.readings if connection.report.takes_turns else ():
            for holding in reading.holdings:
                methods = [option.method for option in holding.options if option.method in _METHODS]
                if holding.id == evict.holder.id and evict.method in methods:
                    evict = replace(evict, holder=holding, for_label="")
                    evictions.start(context, evict, connection, reading.uuid, None)
                    return
    _send(context, Evicted(evict.id, "busy"))


def _is_silent(context: Context) -> bool:
    since = context.state.uplink.unanswered_since
    return since is not None and context.now - since > SILENT_SECONDS


def _send(context: Context, message: Up) -> None:
    context.commands.append(Send(context.state.uplink.connections[0], message))
