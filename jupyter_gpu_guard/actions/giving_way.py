"""Carries out the steps of a plan, on holders that nobody has named one by one."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ..model import Action, GoneError, Holder, Outcome, RefusedError
from .dispatcher import Dispatcher
from .request import ActionRequest


async def give_way(
    dispatcher: Dispatcher, steps: Iterable[tuple[Holder, Action]], request: ActionRequest
) -> Outcome:
    """Each only if it is still idle, and a traceback stays. Refused only if all of them refuse."""
    outcomes, refusals = [], []
    for holder, action in steps:
        while_idle = replace(request, idle_since=holder.idle_since, caches_only=True)
        try:
            with suppress(GoneError):
                outcomes.append(await dispatcher.act(holder.id, action, while_idle))
        except RefusedError as refusal:
            refusals.append(refusal)
    if not outcomes:
        refusals.append(RefusedError("no_idle_kernel", "No notebook of yours is idle on that GPU."))
        raise refusals[0]
    measured = [outcome.freed_bytes for outcome in outcomes if outcome.freed_bytes is not None]
    messages = [outcome.message for outcome in outcomes] + [each.message for each in refusals]
    return Outcome(sum(measured) if measured else None, " ".join(messages))
