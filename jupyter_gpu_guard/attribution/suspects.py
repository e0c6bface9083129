"""Who probably has a GPU's unattributed memory, where the driver gives no sizes by process.

This names holders and changes no figure, so holders + unattributed is still what is used.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..model import CONTEXT_BYTES, Gpu, Holder, State
from ..units import GIB, NOTICEABLE_BYTES
from .ledger import NO_SIZES_NOTE

#: What a desktop's windows ordinarily take together.
_DESKTOP_BYTES = GIB
_MOST_NAMED = 3


def with_suspects(state: State) -> State:
    """Return the state with each GPU's ``suspects``, and with a note that names them."""
    gpus = tuple(_with_suspects(gpu, state.holders) for gpu in state.gpus)
    return state if gpus == state.gpus else replace(state, gpus=gpus)


def _with_suspects(gpu: Gpu, holders: Sequence[Holder]) -> Gpu:
    if gpu.suspects:
        gpu = replace(gpu, suspects=(), note=gpu.note and NO_SIZES_NOTE)
    if (gpu.unattributed_bytes or 0) < NOTICEABLE_BYTES or gpu.unified:
        return gpu
    unsized = [holder for holder in holders if holder.is_unsized_on(gpu.uuid)]
    desktops = [holder for holder in unsized if holder.kind == "desktop"]
    programs = [holder for holder in unsized if holder.kind != "desktop"]
    ordinary = CONTEXT_BYTES * len(programs) + (_DESKTOP_BYTES if desktops else 0)
    if (gpu.unattributed_bytes or 0) < ordinary + NOTICEABLE_BYTES:
        return gpu
    if suspects := [holder for holder in programs if _could_have_more(holder, gpu.uuid)]:
        ids = tuple(holder.id for holder in suspects)
        return replace(gpu, suspects=ids, note=_naming(suspects, has_desktop=bool(desktops)))
    if desktops:
        note = f"Probably desktop programs, such as {_listed(desktops, 'and')}."
        return replace(gpu, note=f"{note} The driver gives no sizes by process here.")
    return gpu


def _could_have_more(holder: Holder, gpu: str) -> bool:
    """Return whether it could have much more than its own figure and a context."""
    if any(job.is_on(gpu) for job in holder.jobs):
        return True
    if holder.state in ("parked", "lost"):
        return False
    if holder.memory is None:
        return not holder.bytes_on(gpu)
    return not any(part.gpu == gpu and part.is_complete for part in holder.memory.by_gpu)


def _naming(suspects: Sequence[Holder], *, has_desktop: bool) -> str:
    if len(suspects) == 1:
        who = f"Most of it is probably in {suspects[0].label}"
        why = "it is the only holder that cannot report its own"
    else:
        who = f"Most of it may be in {_listed(suspects, 'or')}"
        why = "these cannot report their own"
    desktop = " Desktop programs have some too." if has_desktop else ""
    return f"{who}: the driver gives no sizes by process here, and {why}.{desktop}"


def _listed(holders: Sequence[Holder], conjunction: str) -> str:
    labels = [holder.label for holder in holders[:_MOST_NAMED]]
    if rest := len(holders) - len(labels):
        labels.append(f"{rest} more")
    return f" {conjunction} ".join(filter(None, (", ".join(labels[:-1]), labels[-1])))
