"""Tells a client what has been decided for its request, and logs what is news."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from . import evictions, reservations
from .context import Context
from .messages import HOPELESS, PASSING, Deny, Queued, Sizes
from .state import Entry

#: A request that may be denied waits this long for a GPU that cannot be read.
_BLIND_SECONDS = 5
#: How much longer than its timeout a request waits for what is about to pass.
_PASSING_SECONDS = 180
#: A program that has ended may still show its memory for this long, and then looks idle.
_LEAVING_SECONDS = 2
#: Nobody has asked for these, so they are logged only if they had to wait.
_ROUTINE = ("growth", "peak", "share")


def grant(context: Context, entry: Entry, sizes: Sizes) -> None:
    """Grant a request."""
    evictions.credit_unfinished(context, entry)
    evictions.credit_hubs(entry)
    reservations.reserve(context, entry, sizes)
    if entry.reply and (entry.logged or entry.evictions or entry.request.kind not in _ROUTINE):
        context.log(entry, entry.reply)


def queue(context: Context, entry: Entry, queued: Queued) -> None:
    """Say what a request waits for, or deny the request if that is its end."""
    request, reason = entry.request, queued.reason
    reply: Queued | Deny = queued
    if reason == "busy":
        entry.not_stuck_until = context.now + _LEAVING_SECONDS
    elif reason == "stuck" and request.kind == "allocation" and context.now < entry.not_stuck_until:
        return
    if request.timeout is not None or request.kind in ("allocation", "peak"):
        waited = context.now - entry.arrived_at
        more = _PASSING_SECONDS if reason in PASSING else 0
        timed_out = request.timeout is not None and waited >= request.timeout + more
        is_blind = reason == "no_reading" and waited > _BLIND_SECONDS
        if timed_out or is_blind or reason in HOPELESS:
            evictions.credit_hubs(entry)
            reply = Deny(**asdict(queued), timed_out=timed_out and bool(request.timeout))
    if entry.evictions:
        reply = replace(reply, evictions=entry.evictions)
    if reply == entry.reply:
        return
    entry.reply = reply
    context.send(entry.connection, reply)
    news = (reason, *(holding.id for holding in reply.holders[:1]))
    # The peak of a parked kernel's cell is part of its request to resume.
    is_worth_logging = reason not in (*PASSING, "not_ready") and (
        request.ready or request.kind != "peak"
    )
    if isinstance(reply, Deny) or (is_worth_logging and news != entry.logged):
        entry.logged = news
        context.log(entry, reply)
