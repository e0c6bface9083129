"""Measures what an action freed, according to the driver."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Set

from ..attribution.processes import Process
from ..attribution.snapshot import Snapshot
from ..model import Holder, Outcome, State
from ..units import MIB, NOTICEABLE_BYTES, format_bytes
from .request import ActionContext

# The driver takes a moment to let go of a process that has exited or been parked.
_SETTLE_SECONDS = 3


async def measure(
    context: ActionContext, done: str, *, vacates: bool | Set[Process] = False
) -> Outcome:
    """Return an action's outcome: the sentence ``done``, and how much came free.

    ``vacates`` says what the action takes off the GPU: the whole holder if true, or a set of its
    processes. The measurement waits a moment for the driver to show that.
    """
    deadline = time.monotonic() + _SETTLE_SECONDS
    after = await context.read()
    while vacates and not _has_vacated(context, after, vacates) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        after = await context.read()
    freed = freed_between(context.before, after, context.holder)
    if freed is None:
        amount = "The driver cannot say how much that freed."
    else:
        amount = f"That freed {format_bytes(freed)}." if freed >= MIB else "That freed nothing."
    return Outcome(freed, " ".join((done, amount, *_survivors(context, after))))


def freed_between(before: Snapshot, after: Snapshot, holder: Holder) -> int | None:
    """Return how much of a holder's memory came free between two readings, if that is known."""
    if after.state.status != "ok":
        return None
    if any(usage.basis != "driver" for usage in holder.usage):
        drop = _change(before.state, after.state, holder, "used_bytes")
        return None if drop is None else max(-drop, 0)
    # By process, so that what neighbours take meanwhile does not count.
    sizes = before.sizes(holder.id)
    now = {p: size for key in after.accounts for p, size in after.sizes(key).items() if p in sizes}
    freed = sum((size or 0) - (now.get(process) or 0) for process, size in sizes.items())
    return max(freed - _newly_unattributed(before.state, after.state, holder), 0)


def _has_vacated(context: ActionContext, after: Snapshot, who: bool | Set[Process]) -> bool:
    if isinstance(who, bool):
        is_still_listed = context.holder.id in after.accounts
    else:
        is_still_listed = not who.isdisjoint(after.sizes(context.holder.id))
    if is_still_listed:
        return False
    return not _newly_unattributed(context.before.state, after.state, context.holder)


def _newly_unattributed(before: State, after: State, holder: Holder) -> int:
    """Return the memory that the driver no longer lists under a process, but has not freed."""
    rise = _change(before, after, holder, "unattributed_bytes") or 0
    return rise if rise >= NOTICEABLE_BYTES else 0


def _change(before: State, after: State, holder: Holder, figure: str) -> int | None:
    """Return how much a figure of ``Gpu`` rose, summed over the holder's GPUs."""
    total = 0
    for usage in holder.usage:
        old, new = (getattr(state.gpu(usage.gpu), figure, None) for state in (before, after))
        if old is None or new is None:
            return None
        total += new - old
    return total


def _survivors(context: ActionContext, after: Snapshot) -> list[str]:
    """Return a sentence for each leftover that the holder's processes have become."""
    members = set(context.before.members.get(context.holder.id, ()))
    return [
        f"{holder.label} is left over and still holds {format_bytes(holder.bytes)}."
        for holder in after.state.holders
        if holder.kind == "leftover" and members.intersection(after.members.get(holder.id, ()))
    ]
