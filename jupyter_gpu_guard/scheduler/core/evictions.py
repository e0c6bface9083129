"""Asks clients to evict their holders, and follows what comes of it."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from .choice import Choice
from .context import Context
from .events import Send
from .messages import LEASE_SECONDS, REPEAT_SECONDS, Evict, Evicted, Outcome
from .picture import Candidates, eviction_key
from .state import Connection, Entry, Eviction

#: An eviction is not tried again for this long, unless its holder has been used since.
_RETRY_SECONDS = 30
#: A holder that was not ready counts as busy for this long, so that another is chosen.
_BUSY_SECONDS = 1
#: On a Hub, a client that is asked this often for one request, or never answers, is passed over.
_MOST_ASKED, DISTRUST_SECONDS = 20, 60


def start_for(
    context: Context, entry: Entry, gpu: str, choices: Sequence[Choice], among: Candidates
) -> None:
    """Start the evictions that make room for a request."""
    asker, parks_others = context.state.connections[entry.connection], False
    for holding, option in choices:
        owner = among.connection_of[holding.id]
        other_user = asker.user if asker.user != owner.user else None
        parks_others |= bool(other_user) and option.method != "release"
        key = f"{entry.request.id}-{context.poll([gpu])}"
        evict = Evict(key, holding, option.method, entry.request.label, other_user)
        start(context, evict, owner, gpu, entry.request.id)
        context.log(entry, _as_credited(evict, owner))
    if parks_others:
        context.policy.note_parks_for(asker, context.now)


def start(
    context: Context, evict: Evict, owner: Connection, gpu: str, request_id: str | None
) -> None:
    """Ask a client for one eviction."""
    now = context.now
    context.state.evictions[evict.id] = Eviction(evict, owner.id, gpu, request_id, now, now)
    context.send(owner.id, evict)


def finish(context: Context, eviction: Eviction, outcome: Outcome) -> None:
    """End an eviction. Nobody else is evicted from its GPU until that has been read again."""
    state, evict = context.state, eviction.evict
    owner = state.connections[eviction.connection]
    del state.evictions[evict.id]
    state.evicted_polls[eviction.gpu] = context.poll([eviction.gpu])
    context.touch(owner.report.sees, forget_pictures=True)
    if outcome == "busy":
        state.busy_until[evict.holder.id] = context.now + _BUSY_SECONDS
    else:
        state.tried_until[eviction_key(evict.holder, evict.method)] = context.now + _RETRY_SECONDS
    if eviction.request_id is None and state.uplink.connections:
        context.commands.append(Send(state.uplink.connections[0], Evicted(evict.id, outcome)))
    entry = state.entries.get(eviction.request_id or "")
    if entry is None or not entry.is_waiting:
        return
    if outcome == "done":
        entry.evictions += (_as_credited(evict, owner),)
    else:
        context.log(entry, Evicted(evict.holder.label, outcome))
    asked = entry.asked[owner.id] = entry.asked.get(owner.id, 0) + 1
    if context.policy.is_shared and asked % _MOST_ASKED == 0:
        owner.distrusted_until = context.now + DISTRUST_SECONDS


def credit_unfinished(context: Context, entry: Entry) -> None:
    """Add the evictions that are freeing their memory, since a request goes as soon as it can."""
    for eviction in context.state.evictions.values():
        if eviction.request_id == entry.request.id:
            owner = context.state.connections[eviction.connection]
            there = (reading for reading in owner.report.readings if reading.uuid == eviction.gpu)
            by_id = {holding.id: holding for reading in there for holding in reading.holdings}
            after = by_id.get(eviction.evict.holder.id)
            # Its size may be from an earlier moment than the free memory, so that tells nothing.
            if after is None or after.is_evicting or after.state != "busy":
                entry.evictions += (_as_credited(eviction.evict, owner),)


def credit_hubs(entry: Entry) -> None:
    """Add the evictions that the Hub's scheduler has had carried out for a request."""
    if entry.forwarded and entry.forwarded.reply:
        entry.evictions += entry.forwarded.reply.evictions


def expire(context: Context) -> None:
    """Repeat the evictions that have no answer, and give up on those that are overdue."""
    state, now = context.state, context.now
    for eviction in list(state.evictions.values()):
        owner = state.connections[eviction.connection]
        is_silent = now - max(owner.heard_at, eviction.started_at) > LEASE_SECONDS
        if is_silent or now - eviction.started_at > context.policy.eviction_seconds(eviction):
            if context.policy.is_shared:
                owner.distrusted_until = now + DISTRUST_SECONDS
            finish(context, eviction, "refused")
        elif now - eviction.sent_at >= REPEAT_SECONDS:
            eviction.sent_at = now
            context.send(owner.id, eviction.evict)
    state.tried_until = {key: at for key, at in state.tried_until.items() if at > now}
    state.busy_until = {key: at for key, at in state.busy_until.items() if at > now}


def _as_credited(evict: Evict, owner: Connection) -> Evict:
    """Return an eviction as the one that it was for sees it."""
    return replace(evict, other_user=owner.user) if evict.other_user else evict
