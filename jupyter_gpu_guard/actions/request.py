"""A request for an action, and the checks that every action starts with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime

from ..allowed import (
    for_automatic_action,
    ignoring_held_cell,
    is_protected,
    is_working,
    refusal,
    with_pin_timeout,
)
from ..attribution.snapshot import Snapshot
from ..model import (
    Action,
    ActionCause,
    Cost,
    GoneError,
    Holder,
    Outcome,
    ParkMethodName,
    RefusedError,
    State,
)
from .cost import covers

_LOSES_WORK = ("restart", "shutdown", "end")
_DOING = {"unknown": "may be working", "idle": "has a cell that waits"}


@dataclass(frozen=True)
class ActionRequest:
    """Who asks for an action, why, and with which options."""

    actor: str = ""
    why: ActionCause = "request"
    force: bool = False
    names: tuple[str, ...] = ()
    history: bool = False
    note: str = ""
    #: The free memory to ask another user for.
    needed_bytes: int | None = None
    #: Release caches, and leave even an out-of-memory traceback.
    caches_only: bool = False
    #: Refuse a release that would delete a model, unless it brings its confirmation.
    ask_first: bool = False
    #: Ask for these GPUs, or release on them as far as the frameworks can tell them apart.
    gpus: tuple[str, ...] = ()
    method: ParkMethodName | None = None
    #: End these processes, and no others.
    pids: tuple[int, ...] = ()
    #: Go ahead only if this is still the confirmation of the action's cost.
    confirmation: str | None = None
    #: Go ahead only if the holder has been idle ever since this time, and is not protected.
    idle_since: datetime | None = None
    #: The actor is another user of the Hub.
    other_user: bool = False
    #: After this many idle seconds, a pin no longer protects the holder.
    pin_timeout: float | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the action is done without a word from the kernel's owner."""
        return self.why in ("idle_policy", "hub_request", "turn")


@dataclass(frozen=True)
class ActionContext:
    """A request that has passed its checks, with the reading that it was checked against."""

    holder: Holder
    request: ActionRequest
    before: Snapshot
    #: Takes a new reading.
    read: Callable[[], Awaitable[Snapshot]]

    @property
    def found_a_cell_waiting(self) -> bool:
        """Whether a cell was already waiting for room when the request was checked."""
        return self.holder.kernel is not None and self.holder.kernel.cell_waits


#: Carries out one kind of action.
ActionHandler = Callable[[ActionContext], Awaitable[Outcome]]
#: Works out an action's cost. Where its second argument, ``with_details``, is false, it may leave
#: out all but what ``approve`` needs.
CostEstimator = Callable[[ActionContext, bool], Awaitable[Cost]]


def check(state: State, holder_id: str, action: Action, request: ActionRequest) -> Holder:
    """Return the holder if the action is allowed in this state, or else raise why not."""
    holder = state.holder(holder_id)
    if holder is None:
        raise GoneError("No such holder has GPU memory now.")
    if request.is_automatic:
        holder = for_automatic_action(holder)
    found = holder
    if request.why == "turn":
        holder = ignoring_held_cell(holder)
    if refused := refusal(holder, action, current=state.status == "ok", method=request.method):
        raise RefusedError(*refused)
    if request.idle_since and (holder.state, holder.idle_since) != ("idle", request.idle_since):
        raise RefusedError("busy", f"{holder.label} has been used meanwhile.")
    if request.idle_since and is_protected(with_pin_timeout(holder, request.pin_timeout)):
        raise RefusedError("busy", f"{holder.label} is kept or in use.")
    return found


async def approve(context: ActionContext, action: Action, estimate: CostEstimator | None) -> None:
    """Refuse an action that would lose more than the caller has confirmed or forced."""
    holder, request = context.holder, context.request
    may_need_asking = action == "park" or (action == "release" and request.ask_first)
    if estimate and request.confirmation is not None:
        cost = await estimate(context, False)
        if not covers(request.confirmation, cost):
            raise RefusedError("changed", f"{holder.label} has changed since you were asked.")
    elif estimate and may_need_asking and (cost := await estimate(context, False)).consequences:
        undone = "parked" if action == "park" else "released"
        raise RefusedError("needs_confirmation", f"{holder.label} was not {undone}. {cost.message}")
    if action in _LOSES_WORK and is_working(holder) and not request.force:
        doing = _DOING.get(holder.state, f"is {holder.state}")
        raise RefusedError("needs_force", f"{holder.label} {doing}, so this has to be forced.")
