"""Whether an action on a holder is allowed, and if not why. The state and the dispatcher ask."""

from __future__ import annotations

from dataclasses import replace

from .model import Action, Holder, KernelTraits

#: A reason for scripts, and a sentence for people.
Refusal = tuple[str, str]

#: These wait for the kernel, which may be stuck in CUDA, and nothing is lost if they are cut off.
CAN_BE_CUT_OFF = ("release", "drop")
CUT_IN = ("restart", "shutdown")
IN_PROGRESS: Refusal = ("in_progress", "Another action on this holder is under way.")

_ORDER: tuple[Action, ...]
_ORDER = ("resume", "release", "drop", "restart", "shutdown", "end", "park", "ask")
_VERBS = {"shutdown": "shut down", "ask": "ask for", "drop": "drop variables of"}


def with_actions(holder: Holder, *, current: bool = True) -> Holder:
    """``current`` says that the driver has just described it."""
    allowed = (action for action in _ORDER if not refusal(holder, action, current=current))
    return replace(holder, actions=tuple(allowed))


def refusal(holder: Holder, action: Action, *, current: bool = True) -> Refusal | None:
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
    return _of_kernel(holder, kernel, action) if kernel else _of_process(holder, action)


def is_spared(holder: Holder) -> bool:
    """Whether it is left alone by whatever acts without a person naming it."""
    kernel = holder.kernel
    return kernel is not None and (kernel.pinned or kernel.serving or kernel.cell_waits)


def is_working(holder: Holder) -> bool:
    """Whether ending it has to be forced."""
    return holder.state != "idle" or (holder.kernel is not None and holder.kernel.cell_waits)


def _of_kernel(holder: Holder, kernel: KernelTraits, action: Action) -> Refusal | None:
    if action in ("restart", "shutdown"):
        return None
    if action == "end":
        return None if holder.jobs else _cannot(holder, action, "Restart it or shut it down.")
    if holder.state == "lost":
        return "failed", holder.note or f"The GPU state of {holder.label} is lost."
    if action == "resume":
        return ("no_room", kernel.resume_refusal) if kernel.resume_refusal else None
    if holder.state == "parked":
        return "parked", f"{holder.label} is parked."
    if action == "park" and kernel.park_refusal:
        return "unsafe", kernel.park_refusal
    if kernel.running_cell:
        return "busy", f"{holder.label} is running a cell."
    if "agent" not in holder.reach:
        return _cannot(holder, action, holder.note or "It has not finished starting.")
    if action == "park" and is_working(holder):
        return "busy", f"{holder.label} is working."
    if action == "park" and not kernel.may_park:
        return "not_allowed", "Parking is turned off."
    return None


def _of_process(holder: Holder, action: Action) -> Refusal | None:
    if action == "end":
        why = "It is a Jupyter server or a desktop program, or this command itself."
        return None if "signal" in holder.reach else _cannot(holder, action, why)
    if action == "release" and holder.kind == "process" and holder.state != "idle":
        return "busy", f"{holder.label} is working."
    if action == "release" and "agent" in holder.reach:
        return None
    which = "that can be reached" if action == "release" else "of a server with GPU Guard"
    return _cannot(holder, action, f"It is not a kernel {which}. {holder.note or ''}".strip())


def _cannot(holder: Holder, action: Action, why: str) -> Refusal:
    return "unsupported", f"Cannot {_VERBS.get(action, action)} {holder.label}. {why}"
