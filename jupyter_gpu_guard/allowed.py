"""Whether an action on a holder is allowed, and if not why. The state and the dispatcher ask."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime, timezone

from .model import Action, Holder, KernelTraits, ParkMethodName

#: A reason for scripts, and a sentence for people.
Refusal = tuple[str, str]

#: These wait for the kernel, which may be stuck in CUDA, and nothing is lost if they are cut off.
CAN_BE_CUT_OFF = ("release", "drop")
CUT_IN = ("restart", "shutdown")
IN_PROGRESS: Refusal = ("in_progress", "Another action on this holder is under way.")
FORBIDDEN = "Parking is turned off."

_ORDER: tuple[Action, ...]
_ORDER = ("resume", "release", "drop", "restart", "shutdown", "end", "park", "ask")
_VERBS = {"shutdown": "shut down", "ask": "ask for", "drop": "drop variables of"}


def with_actions(holder: Holder, *, current: bool = True) -> Holder:
    """``current`` says that the driver has just described it."""
    allowed = (action for action in _ORDER if not refusal(holder, action, current=current))
    return replace(holder, actions=tuple(allowed))


def refusal(
    holder: Holder, action: Action, *, current: bool = True, method: ParkMethodName | None = None
) -> Refusal | None:
    kernel = holder.kernel
    if not current and not (kernel and kernel.remote):
        return "stale", "The driver is not answering, so nothing can be verified."
    if holder.under_way and not (action in CUT_IN and holder.under_way in CAN_BE_CUT_OFF):
        return IN_PROGRESS
    if action == "ask":
        only = "Only another user of a JupyterHub with GPU Guard's service can be asked."
        return None if "hub" in holder.reach else _cannot(holder, action, only)
    if holder.kind == "other_user":
        return "not_yours", "This memory belongs to another user."
    if action == "resume" and holder.state not in ("parked", "lost"):
        return _cannot(holder, action, "It is not parked.")
    return _of_kernel(holder, kernel, action, method) if kernel else _of_process(holder, action)


def is_spared(holder: Holder) -> bool:
    """Whether it is left alone by whatever acts without a person naming it."""
    kernel = holder.kernel
    if kernel is None:
        return False
    return kernel.pinned or kernel.serving or kernel.cell_waits or kernel.guarded_elsewhere


def as_if_not_held(holder: Holder) -> Holder:
    """While turns are taken, a kernel whose cell is held at the gate gives way like any other."""
    return replace(holder, kernel=holder.kernel and replace(holder.kernel, cell_waits=False))


def minding_pin(holder: Holder, timeout: float | None) -> Holder:
    """A Hub's admin can limit how long a pin keeps an idle kernel's memory from other users."""
    if timeout is None or not (holder.kernel and holder.idle_since):
        return holder
    has_lapsed = (datetime.now(timezone.utc) - holder.idle_since).total_seconds() >= timeout
    return replace(holder, kernel=replace(holder.kernel, pinned=False)) if has_lapsed else holder


def is_working(holder: Holder) -> bool:
    """Whether ending it has to be forced."""
    return holder.state != "idle" or (holder.kernel is not None and holder.kernel.cell_waits)


def _of_kernel(
    holder: Holder, kernel: KernelTraits, action: Action, method: ParkMethodName | None
) -> Refusal | None:
    is_outside = holder.kind == "process"
    if action in ("restart", "shutdown"):
        return _cannot(holder, action, "Do that where it was started.") if is_outside else None
    if action == "end":
        return (
            None
            if holder.jobs or is_outside
            else _cannot(holder, action, "Restart it or shut it down.")
        )
    if holder.state == "lost":
        return "failed", holder.note or f"The GPU state of {holder.label} is lost."
    if holder.state == "parked":
        is_possible = action == "resume" or (action == "drop" and kernel.parked_by == "tensors")
        if not is_possible:
            return "parked", f"{holder.label} is parked."
    unavailable = _why_not_by(kernel, method) if action == "park" else None
    if unavailable and unavailable[0] == "unsafe":
        return unavailable
    if kernel.running_cell and kernel.parked_by != "driver":
        return "busy", f"{holder.label} is running a cell."
    if action == "resume":
        return ("no_room", kernel.resume_refusal) if kernel.resume_refusal else None
    if "agent" not in holder.reach:
        return _cannot(holder, action, holder.note or "It has not finished starting.")
    if action == "park" and is_working(holder):
        return "busy", f"{holder.label} is working."
    return unavailable


def _why_not_by(kernel: KernelTraits, method: ParkMethodName | None) -> Refusal | None:
    if method in kernel.park_methods if method else kernel.park_methods:
        return None
    of_tensors = None if kernel.tensors_refusal == FORBIDDEN else kernel.tensors_refusal
    if method == "tensors":
        return ("unsafe", of_tensors) if of_tensors else ("not_allowed", FORBIDDEN)
    reasons = [kernel.park_refusal or FORBIDDEN, None if method else of_tensors]
    message = " ".join(dict.fromkeys(filter(None, reasons)))
    return "unsafe" if kernel.park_refusal else "not_allowed", message


def _of_process(holder: Holder, action: Action) -> Refusal | None:
    if action == "end":
        why = "It is a Jupyter server or a desktop program, or this command itself."
        return None if "signal" in holder.reach else _cannot(holder, action, why)
    is_inside = action == "release" or (action in ("drop", "park") and "outside" in holder.reach)
    if is_inside and holder.kind == "process" and holder.state != "idle":
        return "busy", f"{holder.label} is working."
    if is_inside and "agent" in holder.reach:
        return None
    which = "that can be reached" if action == "release" else "of a server with GPU Guard"
    return _cannot(holder, action, f"It is not a kernel {which}. {holder.note or ''}".strip())


def _cannot(holder: Holder, action: Action, why: str) -> Refusal:
    return "unsupported", f"Cannot {_VERBS.get(action, action)} {holder.label}. {why}"
