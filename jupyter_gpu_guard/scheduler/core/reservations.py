"""Keeps granted room from others until it is used, given back or overdue."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from .context import Context
from .messages import Grant, Request
from .picture import Picture
from .state import Entry, Reservation

#: A restore keeps its GPU shut until it ends, and the others may need their peaks again.
_KEPT_WHEN_USED = ("restore", "peak", "notebook")


def reserve(context: Context, entry: Entry, sizes: dict[str, int]) -> None:
    """Grant a request that room."""
    request = entry.request = replace(entry.request, sizes=sizes, granted=True)
    if request.kind == "growth":
        context.touch(sizes)
    elif sizes and request.has_place:
        until = context.now + context.policy.reserved_seconds(request)
        context.state.reservations[request.id] = Reservation(request, sizes, until)
        context.touch(sizes)
    entry.reply = Grant(request.id, sizes, entry.evictions)
    context.send(entry.connection, entry.reply)


def update(context: Context, entry: Entry, request: Request) -> None:
    """Follow what a client says of a request that has been granted."""
    if (reservation := context.state.reservations.get(request.id)) is None:
        return
    if request.holder != reservation.request.holder:
        # A queued notebook has no kernel until it has been granted room.
        names = {"holder": request.holder, "kernel_id": request.kernel_id}
        entry.request = replace(entry.request, **names)
        reservation.request = replace(reservation.request, **names)
        context.touch(reservation.granted)
    said = reservation.said_left[1] if reservation.said_left else reservation.granted
    is_news = request.granted and request.sizes != said
    if context.policy.is_shared and is_news:
        reservation.said_left = context.poll(reservation.granted), request.sizes


def end(context: Context, request_id: str) -> None:
    """End a reservation, or a job's growth.

    An earlier reading may not show what it was used for, so ask for one.
    """
    reservation = context.state.reservations.get(request_id)
    if reservation and reservation.ended_poll is None:
        reservation.ended_poll = context.poll(reservation.granted)
    _tell(context, request_id, {})


def expire(context: Context) -> None:
    """End the reservations that have not been used in time."""
    for key, reservation in context.state.reservations.items():
        if reservation.until <= context.now:
            end(context, key)


def follow_use(context: Context, gpus: Collection[str]) -> None:
    """Shrink the reservations on these GPUs by what their holders have taken since."""
    for reservation in context.state.reservations.values():
        if reservation.ended_poll is None and any(gpu in gpus for gpu in reservation.granted):
            _shrink(context, reservation)


def _shrink(context: Context, reservation: Reservation) -> None:
    request, unused = reservation.request, {}
    for gpu, size in reservation.granted.items():
        picture = context.picture(gpu)
        left = (
            _unused(context, reservation, gpu, picture) if picture else request.sizes.get(gpu, size)
        )
        if left or request.kind in _KEPT_WHEN_USED:
            unused[gpu] = left
    if unused != request.sizes:
        reservation.request = replace(request, sizes=unused)
        _tell(context, request.id, unused)
    if not unused:
        end(context, request.id)


def counted_on(context: Context, gpu: str, picture: Picture) -> Iterator[tuple[Request, int]]:
    """Yield the reservations that count against this reading of a GPU, with their sizes."""
    for reservation in context.state.reservations.values():
        is_over = reservation.ended_poll is not None and reservation.ended_poll <= picture.poll
        if gpu in reservation.granted and not is_over:
            yield reservation.request, _unused(context, reservation, gpu, picture)


def _unused(context: Context, reservation: Reservation, gpu: str, picture: Picture) -> int:
    if context.policy.is_shared:  # Its holder's size there may be newer than the free memory.
        left = reservation.request.sizes.get(gpu, 0)
        poll, sizes = reservation.said_left or (0, reservation.granted)
        said = min(sizes.get(gpu, 0), reservation.granted[gpu])
        return said if poll <= picture.poll else max(said, left)
    if reservation.request.kind == "allocation":  # What has been used may be another thread's.
        return reservation.granted[gpu]
    held = picture.held_by(reservation.request)
    taken = held - reservation.held_before.setdefault(gpu, held)
    if reservation.request.kind not in ("peak", "notebook"):  # These may need again what they free.
        taken = max(taken, 0)
    return max(reservation.granted[gpu] - taken, 0)


def _tell(context: Context, request_id: str, sizes: dict[str, int]) -> None:
    entry = context.state.entries.get(request_id)
    if entry and isinstance(entry.reply, Grant) and entry.reply.sizes != sizes:
        entry.request = replace(entry.request, sizes=sizes)
        entry.reply = replace(entry.reply, sizes=sizes)
        context.send(entry.connection, entry.reply)
