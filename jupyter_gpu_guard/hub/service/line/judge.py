"""Plans the line of some GPUs, and gives each need its verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ....model import Holder, Reservation, State
from ....room.giving_way import Step
from ....room.planner import Need
from ....room.turns import Decision, Offer, Turn
from ....units import GIB
from ...messages import SILENT_SECONDS, Deed, GpuReport, Verdict, VerdictOutlook, Way
from ..ledger import Ledger
from .picture import Picture, agreed_reading, first_to_give_way, take_picture
from .seats import Ask, Entry, Seat
from .trust import KEPT_FROM_ESTIMATES, Trust

#: Room is kept for a need for this long in all. After that it is left to its own server.
TURN_SECONDS = 30
#: A server that has not answered a call by then is planned without.
ANSWER_SECONDS = 2
#: A turn that is used at once costs nothing.
_FREE_SECONDS = 2
#: A kernel has this long to begin to give way, and then time to copy at this rate.
_BEGIN_SECONDS, _BYTES_PER_SECOND, _LONGEST_COPY_SECONDS = 8, 2 * GIB, 60
_MOST_ASKS_OF_ONE_USER = 3
_ANY_HOST_RAM = (2**60, 2**60)  # Each owner's server sees to that.


class Judge:
    def __init__(self, ledger: Ledger, trust: Trust, is_over_budget: Callable[[str], bool]) -> None:
        self._ledger = ledger
        self._trust = trust
        self._is_over_budget = is_over_budget
        self._calls = 0
        #: By GPU. A reading from before a kernel gave way would have another asked in vain.
        self._settled_at: dict[str, float] = {}

    def in_order(self, entries: Sequence[Entry]) -> list[Entry]:
        """Two servers of a user both pass on the need of a command, which counts once."""
        distinct: dict[tuple[str, str], Entry] = {}
        for entry in sorted(entries, key=lambda e: (self._is_over_budget(e.user), e.joined_at)):
            distinct.setdefault((entry.user, entry.claim.id), entry)
        return list(distinct.values())

    def judge(self, gpus: set[str], seats: Sequence[Seat], entries: Sequence[Entry]) -> None:
        """``seats`` see those GPUs, and the entries are all that need any of them."""
        now = self._ledger.clock()
        for entry in entries:
            entry.kept_seconds += (now - entry.judged_at) * entry.has_the_turn
            entry.judged_at, entry.verdict = now, _verdict(entry, "alone")
            self._trust.look_for_use(entry.user)
            entry.asks = [ask for ask in entry.asks if self._is_pending(entry, ask, now)]
        line = [entry for entry in self.in_order(entries) if self._is_admitted(entry)]
        for entry in set(entries) - set(line):
            entry.has_the_turn, entry.asks = False, []
        if not line:
            return
        present, oldest = [seat for seat in seats if seat.current(now)], now - SILENT_SECONDS
        settled = {g: agreed_reading(g, present, self._settled_at.get(g, oldest)) for g in gpus}
        readings = (settled[gpu] or agreed_reading(gpu, present, oldest) for gpu in gpus)
        picture = self._picture(list(filter(None, readings)), present, line)
        served = {
            entry.id
            for entry in line
            if any(map(settled.get, entry.claim.sizes)) and _has_been_heard(entry, seats, now)
        }
        self._plan(picture, line, served, now)

    def expire(self) -> None:
        oldest = self._ledger.clock() - SILENT_SECONDS
        self._settled_at = {gpu: at for gpu, at in self._settled_at.items() if at > oldest}

    def _is_admitted(self, entry: Entry) -> bool:
        if entry.has_the_turn or entry.asks:
            return entry.kept_seconds <= TURN_SECONDS
        price = 1 + KEPT_FROM_ESTIMATES * (entry.claim.kind == "estimate")
        is_due = entry.claim.status != "granted" and entry.kept_seconds <= TURN_SECONDS
        return is_due and self._trust.allowance(entry.user) >= price

    def _is_pending(self, entry: Entry, ask: Ask, now: float) -> bool:
        asked, standing = ask.occupant, ask.seat.current(now)
        kernels = standing.occupants if standing else ()
        kernel = next((k for k in kernels if (k.holder, k.gpu) == (asked.holder, asked.gpu)), None)
        if kernel and (kernel.is_giving_way or ask.deed.way in kernel.ways):
            copying = min(asked.movable_bytes / _BYTES_PER_SECOND, _LONGEST_COPY_SECONDS)
            if now < ask.at + _BEGIN_SECONDS + copying * kernel.is_giving_way:
                return True
            self._trust.pass_over(ask.seat.user)
        elif standing and (kernel is None or kernel.bytes < asked.bytes):
            self._settled_at[asked.gpu] = ask.seat.read_at
            entry.helped_by.append(ask.deed)
        return False

    def _picture(self, readings: list[GpuReport], seats: list[Seat], line: list[Entry]) -> Picture:
        asked = {ask.seat.holder_id(ask.occupant.holder) for entry in line for ask in entry.asks}

        def as_planned(user: str, holder: Holder) -> Holder:
            if holder.id in asked:
                return replace(holder, state="busy", actions=(), under_way="park")
            if self._trust.is_passed_over(user):
                return replace(holder, actions=())
            return first_to_give_way(holder) if self._is_over_budget(user) else holder

        shares = {gpu.uuid: self._ledger.shares_on(gpu.uuid) for gpu in readings}
        return take_picture(readings, seats, shares, as_planned)

    def _plan(self, picture: Picture, line: list[Entry], served: set[str], now: float) -> None:
        """Only for the ``served`` entries is anybody asked to give way."""
        needs = [self._need(entry) for entry in line]
        reserved = tuple(
            Reservation("", gpu, size, need.holder_id)
            for need in needs
            if need.granted
            for gpu, size in need.sizes.items()
        )
        state = State("ok", gpus=picture.gpus, holders=picture.holders, reserved=reserved)
        turn = Turn(state, now, needs, [Offer(picture.holders, read_at=now)], _ANY_HOST_RAM)
        plans = turn.plans(served)
        decisions = turn.decide_from(plans, served)
        going = {one.need.id for one in plans if one.verdict == "go"}
        unread = {one.need.id for one in plans if one.verdict == "wait" and one.gpu is None}
        for entry in line:
            entry.has_the_turn = entry.id in going or entry.claim.status == "granted"
        for place, entry in enumerate(line):
            status = entry.claim.status
            if status == "short" or (status == "fits" and not entry.has_the_turn):
                self._call_for(entry, now)
            if entry.has_the_turn:
                entry.verdict = self._on_its_turn(entry, line)
            elif entry.id not in unread:
                decision = decisions.get(entry.id, Decision("coming", None))
                entry.is_hopeless = decision.outlook == "hopeless"
                self._ask(entry, decision.steps or (), picture, now)
                entry.verdict = _verdict(entry, decision.outlook, line[:place])

    def _need(self, entry: Entry) -> Need:
        claim = entry.claim
        has_waited = entry.judged_at - entry.joined_at > ANSWER_SECONDS
        is_waiting = has_waited and entry.is_waiting and not (entry.asks or entry.is_hopeless)
        is_overdue = is_waiting and not self._trust.has_patience_with(entry.user)
        return Need(
            entry.id,
            claim.kind,
            "",
            claim.sizes,
            holder_id=claim.holder and entry.seat.holder_id(claim.holder),
            granted=claim.status == "granted",
            in_part=claim.in_part,
            stalled=entry.is_hopeless or is_overdue,
            asks={ask.occupant.holder: ask.deed.way for ask in entry.asks},
            asked_at=min(entry.called_at, entry.judged_at),
        )

    def _call_for(self, entry: Entry, now: float) -> None:
        if not entry.call:
            self._calls += 1
            entry.call, entry.called_at = self._calls, now

    def _on_its_turn(self, entry: Entry, line: list[Entry]) -> Verdict:
        entry.is_hopeless = False
        entry.helped_by += [ask.deed for ask in entry.asks]
        entry.asks = []
        is_new = entry.kept_seconds < _FREE_SECONDS
        if not (is_new or entry.has_paid_for_turn):
            waiting = {one.user for one in line if one.is_waiting and not one.is_hopeless}
            if waiting - {entry.user}:
                entry.has_paid_for_turn = True
                self._trust.charge(entry.user, entry.claim.sizes, waiting)
        if entry.claim.status == "short":  # Its server's reading is the later, or knows more.
            return _verdict(entry, "coming" if is_new else "alone")
        return _verdict(entry, "go")

    def _ask(self, entry: Entry, steps: Sequence[Step], picture: Picture, now: float) -> None:
        asks = []
        for step in steps:
            seat, parts = picture.kernels[step.holder.id]
            there = next(part for part in parts if part.gpu in entry.claim.sizes)
            way: Way = "tensors" if step.action == "park" else "release"
            asks.append(Ask(seat, there, Deed(user=seat.user, way=way), now))
        owners = {ask.seat.user for ask in asks}
        if any(ask.deed.way == "tensors" and ask.seat.user != entry.user for ask in asks):
            self._trust.charge(entry.user, entry.claim.sizes, owners)
        entry.asks += asks
        entry.asks_by_user.update(owners)
        for owner in owners:
            if entry.asks_by_user[owner] > _MOST_ASKS_OF_ONE_USER:
                self._trust.pass_over(owner)


def _has_been_heard(entry: Entry, seats: Sequence[Seat], now: float) -> bool:
    """Whether all who might give way for it have said so, or have had their time."""
    if not entry.call or entry.claim.status == "own":
        return False
    return now > entry.called_at + ANSWER_SECONDS or all(
        seat.standing.call >= entry.call or now > seat.called_at + ANSWER_SECONDS
        for seat in seats
        if seat.standing and seat.standing.takes_part
    )


def _verdict(entry: Entry, outlook: VerdictOutlook, before: Sequence[Entry] = ()) -> Verdict:
    claim = entry.claim
    ahead = (
        one
        for one in before
        if one.user != entry.user and one.claim.kind != "estimate"
        if not one.claim.sizes.keys().isdisjoint(claim.sizes)
        # Whoever has the turn is ahead only while nothing else keeps this one out.
        if one.is_waiting or claim.status == "fits"
    )
    return Verdict(
        id=claim.id,
        status=claim.status,
        outlook=outlook,
        others_ahead=sum(1 for _ in ahead),
        helped_by=(*entry.helped_by, *(ask.deed for ask in entry.asks)),
    )
