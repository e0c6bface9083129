"""A request for an action, and the checks that every action starts with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..attribution.survey import Snapshot
from ..model import Action, Cost, GoneError, Holder, Outcome, RefusedError, State
from ..units import format_bytes

_LOSES_WORK = ("restart", "shutdown", "end")
_VERBS = {"shutdown": "shut down", "ask": "ask for", "drop": "drop variables of"}


@dataclass(frozen=True)
class ActionRequest:
    actor: str = ""
    why: Literal["request", "cell", "idle_policy", "hub_request"] = "request"
    force: bool = False
    names: tuple[str, ...] = ()
    history: bool = False
    note: str = ""
    #: Release caches, and leave even an out-of-memory traceback.
    caches_only: bool = False
    #: Release on these GPUs, as far as the frameworks can tell them apart.
    gpus: tuple[str, ...] = ()
    #: End these processes, and no others.
    pids: tuple[int, ...] = ()
    #: Go ahead only if this is still the confirmation of the action's cost.
    confirmation: str | None = None
    #: Go ahead only if the holder has been idle ever since this time.
    idle_since: datetime | None = None


@dataclass(frozen=True)
class Order:
    """An action that has passed its checks."""

    holder: Holder
    request: ActionRequest
    before: Snapshot
    #: Takes a new reading.
    read: Callable[[], Awaitable[Snapshot]]


Performer = Callable[[Order], Awaitable[Outcome]]
#: Its second argument says whether more than the confirmation is wanted.
Appraiser = Callable[[Order, bool], Awaitable[Cost]]


def check(state: State, holder_id: str, action: Action, request: ActionRequest) -> Holder:
    """The holder, if the action may go ahead in this state."""
    holder = state.holder(holder_id)
    if holder is None:
        raise GoneError("No such holder has GPU memory now.")
    if action not in holder.actions:
        raise _refusal(state, holder, action)
    if request.idle_since and (holder.state, holder.idle_since) != ("idle", request.idle_since):
        raise RefusedError("busy", f"{holder.label} has been used meanwhile.")
    return holder


async def approve(order: Order, action: Action, appraise: Appraiser | None) -> None:
    """Refuse what loses more than the caller knows of."""
    holder, request = order.holder, order.request
    if appraise and request.confirmation is not None:
        cost = await appraise(order, False)
        if cost.confirmation != request.confirmation:
            raise RefusedError("changed", f"{holder.label} has changed since you were asked.")
    if action in _LOSES_WORK and holder.state != "idle" and not request.force:
        doing = "may be working" if holder.state == "unknown" else f"is {holder.state}"
        raise RefusedError("needs_force", f"{holder.label} {doing}, so this has to be forced.")


def _refusal(state: State, holder: Holder, action: Action) -> RefusedError:
    name, kernel = holder.label, holder.kernel
    if state.status != "ok":
        return RefusedError("stale", "The driver is not answering, so nothing can be verified.")
    if holder.kind == "other_user" and action != "ask":
        return RefusedError("not_yours", "This memory belongs to another user.")
    if kernel and holder.state == "parked" and action == "resume":
        needs = format_bytes(sum(usage.bytes or 0 for usage in kernel.resume_needs))
        return RefusedError("no_room", holder.note or f"{name} needs {needs} free to resume.")
    if holder.state == "parked" and action in ("release", "drop", "park"):
        return RefusedError("parked", f"{name} is parked.")
    if kernel and action == "park" and kernel.park_refusal:
        return RefusedError("unsafe", kernel.park_refusal)
    if kernel and action == "park" and holder.state == "idle":
        return RefusedError("not_allowed", "Parking is turned off.")
    if holder.state != "idle" and action in ("release", "drop", "park"):
        if kernel and kernel.running_cell:
            return RefusedError("busy", f"{name} is running a cell.")
        if (kernel and action == "park") or (holder.kind == "process" and action == "release"):
            return RefusedError("busy", f"{name} is working.")
    cannot = f"Cannot {_VERBS.get(action, action)} {name}."
    return RefusedError("unsupported", f"{cannot} {_why_not(holder, action)}")


def _why_not(holder: Holder, action: Action) -> str:
    if action == "resume":
        return "It is not parked."
    if action == "ask":
        return "Only another user of a JupyterHub with GPU Guard's service can be asked."
    if holder.kernel:
        starting = "It has not finished starting."
        return "Restart it or shut it down." if action == "end" else holder.note or starting
    if action == "end":
        return "It is a Jupyter server or a desktop program, or this command itself."
    which = "that can be reached" if action == "release" else "of a server with GPU Guard"
    return f"It is not a kernel {which}. {holder.note or ''}".strip()
