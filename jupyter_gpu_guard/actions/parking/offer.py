"""Says of each kernel whether it may be parked, and if not why."""

from __future__ import annotations

from dataclasses import replace

from ...allowed import FORBIDDEN
from ...attribution.snapshot import Snapshot
from ...model import Holder, ParkMethodName, State
from ...preferences import Preferences
from .safety import UNIFIED, why_unsafe
from .self_tests import DriverSelfTests

_NO_AGENT = "Parking needs a Python kernel on this machine."


def park_refusal(snapshot: Snapshot, holder: Holder, self_tests: DriverSelfTests) -> str | None:
    """Return why the driver cannot park this kernel even with consent, if it cannot."""
    state = snapshot.state
    gpus = (gpu for gpu in state.gpus if holder.is_on(gpu.uuid))
    unsafe = why_unsafe(state, holder, linux=snapshot.is_linux)
    return unsafe or self_tests.failure(state, gpus) or _why_no_figures(holder)


def _why_no_figures(holder: Holder) -> str | None:
    """Say why the kernel has not described its memory: it has no agent, or CUDA has failed."""
    if holder.memory:
        return None
    return (holder.kernel and holder.kernel.tensors_refusal) or _NO_AGENT


def _tensors_refusal(state: State, holder: Holder) -> str | None:
    """Return why this kernel's tensors cannot be moved, if they cannot."""
    gpus = [gpu for gpu in state.gpus if holder.is_on(gpu.uuid)]
    if holder.memory is None or holder.kernel is None:
        return _why_no_figures(holder)
    if any(gpu.unified for gpu in gpus):
        return UNIFIED
    if any(gpu.exclusive for gpu in gpus):
        return "This GPU takes one process at a time, and moving tensors leaves the context."
    nothing = None if holder.memory.movable_bytes else "PyTorch has nothing on the GPU to move."
    return holder.kernel.tensors_refusal or nothing


def with_park_offers(
    preferences: Preferences, self_tests: DriverSelfTests, snapshot: Snapshot
) -> State:
    """Return the state with each kernel's usable park methods, and why the others are not."""
    state = snapshot.state
    may_park = preferences.in_force("allow_park")
    consents = preferences.consents_to_parking()
    is_forbidden = not may_park and "allow_park" in preferences.locked()

    def offer(holder: Holder) -> Holder:
        if holder.kernel is None or holder.state in ("parked", "lost"):
            return holder
        of_driver = park_refusal(snapshot, holder, self_tests)
        of_tensors = FORBIDDEN if is_forbidden else _tensors_refusal(state, holder)
        works: dict[ParkMethodName, bool] = {
            "tensors": not of_tensors,
            "driver": may_park and not of_driver,
        }
        traits = replace(
            holder.kernel,
            park_refusal=of_driver,
            may_park=may_park,
            needs_park_consent=not (may_park or is_forbidden or of_driver),
            park_consent=consents,
            tensors_refusal=of_tensors,
            park_methods=tuple(name for name in works if works[name]),
        )
        return replace(holder, kernel=traits)

    if state.status != "ok":
        return state
    return replace(state, holders=tuple(map(offer, state.holders)))
