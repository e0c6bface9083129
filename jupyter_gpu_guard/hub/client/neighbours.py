"""Add what the service knows of other users to this server's state.

Another user's report may be false. It can give a name to memory that nobody here accounts for, and
say that its own memory is idle. It never changes a name or a size that this server measured.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from ...actions.request import ActionContext
from ...attribution.snapshot import Snapshot, biggest_first
from ...model import GoneError, Gpu, Holder, Outcome, RefusedError, State, Usage
from ...settings import GpuGuardSettings
from ...units import format_bytes
from ..messages import Ask, Neighbour, Request, mostly_idle_since, overall_state
from ..wording import ANONYMOUS
from .connection import Connection


class Neighbours:
    """The other users on this server's GPUs, as the service last told of them."""

    def __init__(self, settings: GpuGuardSettings) -> None:
        self.connection = Connection(settings.hub_service_url)
        self.known: tuple[Neighbour, ...] = ()
        #: This user's requests that have no answer yet.
        self.asked: Sequence[Request] = ()
        self.budget_bytes: int | None = None
        #: Set when the service has something new for this server, or is owed something.
        self.report_now = asyncio.Event()

    def view(self, snapshot: Snapshot) -> State:
        """Return the state with the other users' names, activity and open requests."""
        state = with_neighbours(snapshot.state, self.known)
        holders = tuple(map(self._with_request, state.holders)) if self.asked else state.holders
        return replace(state, holders=holders, budget_bytes=self.budget_bytes)

    async def ask(self, context: ActionContext) -> Outcome:
        """Ask the user behind a holder to give its memory back."""
        holder, request = context.holder, context.request
        if (neighbour := neighbour_behind(holder, self.known)) is None:
            raise RefusedError("not_reporting", "Only a user whose server reports can be asked.")
        gpus = tuple(u.gpu for u in holder.usage if not request.gpus or u.gpu in request.gpus)
        if not gpus:
            raise GoneError(f"{holder.label} holds nothing on that GPU.")
        if request.needed_bytes:
            check_need(request.needed_bytes, gpus, context.before.state)
        # JSON allows lone surrogates.
        note = request.note.encode(errors="replace").decode()
        await self.connection.ask(Ask(neighbour.id, gpus, note, request.needed_bytes))
        self.report_now.set()
        return Outcome(None, f"{holder.label} has been asked. You will see the answer here.")

    def _with_request(self, holder: Holder) -> Holder:
        neighbour = neighbour_behind(holder, self.known)
        is_asked = neighbour and any(
            neighbour.id == request.neighbour or neighbour.user == request.owner
            for request in self.asked
            if any(map(holder.is_on, request.gpus))
        )
        return replace(holder, progress="Asked, with no answer yet.") if is_asked else holder


def check_need(needed_bytes: int, uuids: Sequence[str], state: State) -> None:
    """Refuse to trouble an owner with a need that is met already, or that never could be."""
    gpus, size = [gpu for gpu in state.gpus if gpu.uuid in uuids], format_bytes(needed_bytes)
    for gpu in gpus:
        if not gpu.exclusive and (gpu.free_bytes or 0) >= needed_bytes:
            raise RefusedError("has_room", f"GPU {gpu.index} has {size} free already.")
    if all(gpu.total_bytes and gpu.total_bytes < needed_bytes for gpu in gpus):
        raise RefusedError("no_room", f"{size} is more than the whole GPU has.")


def with_neighbours(state: State, neighbours: Sequence[Neighbour]) -> State:
    """Return the state with a holder for each other user that this server cannot see."""
    holders = []
    unseen = {neighbour.id: neighbour for neighbour in neighbours}
    for holder in state.holders:
        if neighbour := neighbour_behind(holder, neighbours):
            unseen.pop(neighbour.id, None)
            holder = _with_activity(holder, neighbour)
        holders.append(holder)

    gpus = []
    usage: dict[str, list[Usage]] = {}
    for gpu in state.gpus:
        claims = {
            neighbour.id: Usage(share.gpu, share.bytes, share.basis)
            for neighbour in unseen.values()
            for share in neighbour.shares
            if share.gpu == gpu.uuid
        }
        accepted = _fit_claims(claims, gpu.unattributed_bytes or 0)
        for neighbour_id, portion in accepted.items():
            usage.setdefault(neighbour_id, []).append(portion)
        gpus.append(
            _less_unattributed(gpu, sum(portion.bytes or 0 for portion in accepted.values()))
        )

    holders += [_holder_for(unseen[key], portions) for key, portions in usage.items()]
    return replace(state, gpus=tuple(gpus), holders=biggest_first(holders))


def neighbour_behind(holder: Holder, neighbours: Sequence[Neighbour]) -> Neighbour | None:
    """Return the Hub's user whom another user's holder belongs to, if that is known."""
    if holder.kind != "other_user":
        return None
    for neighbour in neighbours:
        if holder.id == _holder_id(neighbour) or (holder.user and holder.user == neighbour.user):
            return neighbour
    # A Unix name need not be the Hub's, and anonymous users have none.
    claimants = [
        neighbour
        for neighbour in neighbours
        if any(pid in holder.pids for share in neighbour.shares for pid in share.pids)
    ]
    return claimants[0] if len(claimants) == 1 else None


def _fit_claims(claims: dict[str, Usage], room: int) -> dict[str, Usage]:
    """Fit claims, which may be old or false, into the memory that is really unattributed.

    Claims that cannot be true get what the others leave. Those that are too much only together
    share equally, so that none can push another out of sight.
    """
    if not room:
        return {}
    sizes = {key: claim.bytes for key, claim in claims.items() if claim.bytes is not None}
    ranked = sorted(sizes, key=sizes.__getitem__)
    possible = [key for key in ranked if sizes[key] <= room]
    accepted = {key: claim for key, claim in claims.items() if key not in sizes}
    for group in (possible, ranked[len(possible) :]):
        for position, key in enumerate(group):
            size = min(sizes[key], room // (len(group) - position))
            room -= size
            if size == sizes[key]:
                accepted[key] = claims[key]
            elif size:
                accepted[key] = replace(claims[key], bytes=size, basis="lower_bound")
    return accepted


def _less_unattributed(gpu: Gpu, named_bytes: int) -> Gpu:
    """Return a GPU with less unattributed memory, now that this much has a name."""
    if not named_bytes or gpu.unattributed_bytes is None:
        return gpu
    rest = gpu.unattributed_bytes - named_bytes
    return replace(gpu, unattributed_bytes=rest, note=gpu.note if rest else None)


def _holder_id(neighbour: Neighbour) -> str:
    return f"neighbour-{neighbour.id}"


def _holder_for(neighbour: Neighbour, usage: list[Usage]) -> Holder:
    sizes = [portion.bytes for portion in usage if portion.bytes is not None]
    holder = Holder(
        id=_holder_id(neighbour),
        kind="other_user",
        label=neighbour.user or ANONYMOUS,
        user=neighbour.user,
        bytes=sum(sizes) if sizes else None,
        usage=tuple(usage),
    )
    return _with_activity(holder, neighbour)


def _with_activity(holder: Holder, neighbour: Neighbour) -> Holder:
    shares = [share for share in neighbour.shares if holder.is_on(share.gpu)]
    state = overall_state(share.state for share in shares)
    idle_since = mostly_idle_since((share.idle_since, share.idle_bytes) for share in shares)
    if idle_since is None:
        return holder if state == "unknown" else replace(holder, state=state)
    if state == "idle":
        return replace(holder, state=state, idle_since=idle_since, reach=("hub",))
    idle_bytes = sum(min(share.idle_bytes, holder.bytes_on(share.gpu)) for share in shares)
    note = f"{format_bytes(idle_bytes) if idle_bytes else 'Part'} of it is idle."
    return replace(holder, state=state, note=note, reach=("hub",))
