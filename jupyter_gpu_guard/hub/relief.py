"""Carry out a request on this user's idle kernels, under the rules of any other action."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..actions.request import ActionRequest
from ..guard import Guard
from ..model import GoneError, Outcome, RefusedError
from .messages import Relief


async def relieve(
    guard: Guard, relief: Relief, gpus: Sequence[str], request: ActionRequest
) -> Outcome:
    """Release or park each idle kernel on the GPUs. It is refused only if all of them refuse."""
    kernels = [
        holder
        for holder in (await guard.state()).holders
        if holder.kernel and holder.state != "parked" and any(map(holder.is_on, gpus))
    ]
    idle = [holder for holder in kernels if holder.state == "idle"]
    if kernels and not idle:
        raise RefusedError("busy", "Your notebooks on that GPU are working.")
    outcomes, refusals = [], []
    for holder in idle:
        try:
            # The owner has not asked it of this kernel, so a traceback stays.
            while_idle = replace(
                request, idle_since=holder.idle_since, caches_only=True, gpus=tuple(gpus)
            )
            outcomes.append(await guard.act(holder.id, relief, while_idle))
        except RefusedError as refusal:
            refusals.append(refusal)
        except GoneError:
            continue
    if not outcomes:
        refusals.append(RefusedError("no_idle_kernel", "No notebook of yours is idle on that GPU."))
        raise refusals[0]
    measured = [outcome.freed_bytes for outcome in outcomes if outcome.freed_bytes is not None]
    messages = [outcome.message for outcome in outcomes] + [each.message for each in refusals]
    return Outcome(sum(measured) if measured else None, " ".join(messages))
