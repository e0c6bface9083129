"""Describes an account as a holder, with the ways to act on it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..allowed import with_actions
from ..model import Holder, Reach
from .activity import ActivityMeter
from .ledger import Account, jobs_of, total_of
from .owners import Owner, is_outside_kernel
from .processes import Process


def holder_of(
    account: Account, meter: ActivityMeter, members: Sequence[Process], previous: Holder | None
) -> Holder:
    """Return the holder for an account. ``previous`` is the same at the last reading."""
    owner, usage, pids = account.owner, account.usage(), account.pids()
    size, root = total_of(usage), owner.root
    holder = Holder(
        owner.id,
        owner.kind,
        owner.label,
        kernel_id=root.name if root and root.kind == "kernel" else None,
        terminal=root.name if root and root.kind == "terminal" else None,
        state=meter.state,
        idle_since=meter.idle_since,
        bytes=size,
        peak_bytes=max(size or 0, (previous and previous.peak_bytes) or 0) or size,
        pids=pids,
        usage=usage,
        reach=_reach(owner, members),
        origin=owner.origin,
        user=owner.user,
        note=owner.note,
        jobs=jobs_of(_started_in(account), account.entries),
    )
    return with_actions(holder)


def _reach(owner: Owner, members: Sequence[Process]) -> tuple[Reach, ...]:
    """Return the ways to act on a holder. A guard adds those for its own kernels."""
    if owner.kind not in ("terminal", "leftover", "process"):
        return ()
    if any(p.program.role == "jupyter_server" or p.pid == os.getpid() for p in members):
        return ()
    if owner.is_ollama and owner.head not in members:
        return ()  # The server is a kernel's child.
    if is_outside_kernel(owner):
        return "agent", "signal", "outside"
    return ("agent", "signal") if _is_kernel_of_another_program(owner) else ("signal",)


def _is_kernel_of_another_program(owner: Owner) -> bool:
    return owner.kind == "process" and bool(owner.head and owner.head.program.connection_file)


def _started_in(account: Account) -> set[Process]:
    """Return the GPU processes that were started in a terminal or in an outside kernel."""
    owner = account.owner
    is_kernel = _is_kernel_of_another_program(owner)
    if not (is_kernel or owner.kind == "terminal"):
        return set()
    on_gpu = account.processes()
    # Only its agent could tell a kernel from its launcher and its forks.
    return {process for process in on_gpu if not (is_kernel and process.program.role == "kernel")}
