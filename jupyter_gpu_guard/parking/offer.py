"""Says of each kernel whether it may be parked, and if not why."""

from __future__ import annotations

from dataclasses import replace

from ..attribution.survey import Snapshot
from ..model import Holder, State
from ..preferences import Preferences
from .proofs import Proofs
from .safety import why_unsafe


def park_refusal(snapshot: Snapshot, holder: Holder, proofs: Proofs) -> str | None:
    state = snapshot.state
    gpus = (gpu for gpu in state.gpus if holder.is_on(gpu.uuid))
    no_agent = None if holder.memory else "Parking needs a Python kernel on this machine."
    unsafe = why_unsafe(state, holder, linux=snapshot.is_linux)
    return unsafe or proofs.failure(state, gpus) or no_agent


def with_park_offers(preferences: Preferences, proofs: Proofs, snapshot: Snapshot) -> State:
    def offer(holder: Holder) -> Holder:
        if holder.kernel is None or holder.state in ("parked", "lost"):
            return holder
        refusal, allowed = (
            park_refusal(snapshot, holder, proofs),
            preferences.in_force("allow_park"),
        )
        return replace(
            holder, kernel=replace(holder.kernel, park_refusal=refusal, may_park=allowed)
        )

    state = snapshot.state
    return (
        replace(state, holders=tuple(map(offer, state.holders))) if state.status == "ok" else state
    )
