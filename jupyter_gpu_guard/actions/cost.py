"""Works out what an action would lose, and words the question that is asked before it.

Nothing here touches the machine. A cost's ``confirmation`` is a digest of the facts that it states,
so an action that brings it back is refused once those have changed.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..agent.protocol import background_work_note
from ..allowed import is_working
from ..attribution.processes import Process
from ..attribution.programs import is_helper
from ..attribution.snapshot import Snapshot
from ..model import Action, Cost, Holder, Job, Variable
from ..units import format_bytes

_MOST_NAMED = 3
_WORK_STOPS = "It is working right now, and that work will stop."
_UNFINISHED = "It has been stopped, as by Ctrl+Z, and has not finished."
#: Ends the confirmation of an end whose question said that work would be lost.
_WHILE_WORKING = "-working"
_BACKGROUND_RISK = (
    "Such work does not resume the kernel, so it would find the tensors on the CPU. It may then "
    "fail, or leave wrong results. To be safe, stop it first."
)
_HISTORY = (
    "The results kept in Out and the last traceback will be deleted. After an interrupt, that "
    "traceback may hold the only copy of a model. What the notebook shows stays."
)


def confirmation_of(*facts: object) -> str:
    """Return a short digest of the facts that a question states."""
    return hashlib.blake2s(repr(facts).encode(errors="replace"), digest_size=12).hexdigest()


def covers(confirmed: str, cost: Cost) -> bool:
    """Return whether a user who has confirmed that has agreed to this cost.

    Whoever would end a job while it works would also end it once it is idle.
    """
    return cost.confirmation in (confirmed, confirmed.removesuffix(_WHILE_WORKING))


def of_end(
    snapshot: Snapshot, holder: Holder, targets: Collection[Process], *, working: bool | None
) -> Cost:
    """Return the cost of stopping these processes. ``working`` is ``None`` if that is unknown."""
    on_gpu, roots = snapshot.sizes(holder.id), _roots(targets)
    # Workers that hold no GPU memory come and go, so they could never be confirmed.
    lasting = [process for process in targets if process in on_gpu or process in roots]
    others = [p for p in targets if p not in lasting and p.alive and not is_helper(p.program)]
    jobs = snapshot.jobs(holder.id, [*lasting, *others])
    is_kernel, is_whole = _is_kernel(snapshot, holder), _ends_whole(snapshot, holder, targets)
    named = _job_list(jobs) or "it"
    activity = {True: _WORK_STOPS, None: "It may be working right now."}.get(working)
    confirmation = confirmation_of("end", sorted(process.key for process in lasting))
    consequences = [
        _UNFINISHED if holder.state == "stopped" else activity,
        holder.origin and f"It is left over from {holder.origin}.",
        f"This terminates {named}, and whatever has not been saved there is lost.",
        is_kernel and is_whole and "All of its variables will be lost.",
        is_kernel and not is_whole and "The kernel and its variables stay.",
        holder.kind == "terminal" and "The terminal stays.",
    ]
    return _cost(
        f"End {name_of_end(snapshot, holder, targets)}?",
        consequences,
        freed_bytes=_total_bytes(jobs),
        confirmation=confirmation if working is False else confirmation + _WHILE_WORKING,
        working=working is not False,
        jobs=jobs,
    )


def name_of_end(snapshot: Snapshot, holder: Holder, targets: Collection[Process]) -> str:
    """Name what ends: the holder, or as in "train.py in Terminal 1" a part of it."""
    if _ends_whole(snapshot, holder, targets):
        return holder.label
    roots = _roots(targets)
    subject = roots[0].program.label if len(roots) == 1 else f"{len(roots)} jobs"
    return f"{subject} in {holder.label}"


def of_restart(
    snapshot: Snapshot,
    holder: Holder,
    action: Action,
    kernel: Process | None,
    cells_run: int,
    variables: Sequence[Variable],
) -> Cost:
    """Return the cost of a restart or a shutdown.

    ``kernel`` is the kernel's own process, if that is on this machine.
    """
    on_gpu = snapshot.sizes(holder.id)
    others = []
    if kernel:
        others = [
            process
            for process in snapshot.members.get(holder.id, ())
            if process.alive and process not in kernel.lineage()
            if process in on_gpu or not is_helper(process.program)
        ]
    stopping = snapshot.jobs(holder.id, [p for p in others if _stops_with(p, kernel)])
    surviving = snapshot.jobs(holder.id, [p for p in others if not _stops_with(p, kernel)])
    named = ", ".join(map(_with_size, variables[:_MOST_NAMED]))
    paths = holder.kernel.paths if holder.kernel else ()
    running = bool(holder.kernel and holder.kernel.running_cell)
    # What is busy only in the background may be a detached job, which goes on.
    activity = {
        "busy": _WORK_STOPS if running or not surviving else "It is working in the background.",
        "unknown": "It may be working right now.",
    }
    consequences = [
        activity.get(holder.state),
        holder.kernel and holder.kernel.cell_waits and "The cell that waits for room will not run.",
        f"All of its variables will be lost{f', among them {named}' if named else ''}.",
        stopping and f"This also stops {_job_list(stopping)}.",
        surviving and f"Detached from the kernel, {_job_list(surviving)} may go on running.",
        len(paths) > 1 and f"This kernel is shared by {', '.join(paths)}.",
    ]
    working = is_working(holder)
    # Cells and their commands come and go in a working kernel, which could never be confirmed.
    facts = (
        (sorted(job.pid for job in stopping if job.usage),) if working else (cells_run, stopping)
    )
    return _cost(
        f"{'Restart' if action == 'restart' else 'Shut down'} {holder.label}?",
        consequences,
        freed_bytes=None if holder.bytes is None else holder.bytes - (_total_bytes(surviving) or 0),
        confirmation=confirmation_of(action, working, *facts),
        working=working,
        variables=tuple(variables),
        jobs=stopping,
    )


def of_drop(
    holder: Holder, names: Sequence[str], history: bool, cells_run: int, preview: Mapping[str, Any]
) -> Cost:
    """Return the cost of deleting variables or the history.

    ``preview`` is the agent's estimate. Where other names share the memory, it includes that of a
    ``wider`` drop which would free it all.
    """
    variables = tuple(map(Variable.from_report, preview["variables"]))
    by_name = {variable.name: variable for variable in variables}
    listed = ", ".join(_with_size(by_name[name]) if name in by_name else name for name in names)
    plural = "s" if len(names) > 1 else ""
    wider = preview.get("wider")
    sharers = [name for name in wider["names"] if name not in names] if wider else []
    if wider and wider["history"] and not history:
        sharers.append("the history")
    freed = preview["freed_bytes"]
    effect = f"That frees about {format_bytes(freed)}." if freed else "That frees nothing."
    if holder.state == "parked" and freed:
        freed, effect = 0, f"It will need about {format_bytes(freed)} less to resume."
    consequences = [
        names and f"The variable{plural} {listed} will be deleted from {holder.label}.",
        history and _HISTORY,
        sharers and f"The same memory is also in {', '.join(sharers)}, and stays taken meanwhile.",
        preview["kept_by"] and f"It is also kept by {preview['kept_by']}.",
        preview["keeps_memory"] and holder.note,
        effect,
    ]
    return _cost(
        f"Drop {', '.join(names)}?" if names else f"Drop the history of {holder.label}?",
        consequences,
        freed_bytes=freed,
        confirmation=drop_confirmation(names, history, cells_run),
        variables=variables,
        names=tuple(names),
        history=history,
        wider=wider and of_drop(holder, wider["names"], wider["history"], cells_run, wider),
    )


def of_release(holder: Holder, traceback: Sequence[Mapping[str, int]]) -> Cost:
    """Return the cost of a release, which is nothing unless a model would go with a traceback.

    ``traceback`` is what only that keeps alive on each GPU, as the agent reports it.
    """
    model_bytes = sum(part.get("model_bytes", 0) for part in traceback)
    loss = (
        f"The traceback of its out-of-memory error holds the only copy of a model "
        f"({format_bytes(model_bytes)}), which will be deleted with whatever it has learned. "
        "To keep it, run %debug in that notebook and save it first."
    )
    return _cost(
        f"Release {holder.label}?",
        [model_bytes and loss],
        freed_bytes=holder.memory.releasable_bytes if holder.memory else None,
        confirmation=confirmation_of("release", model_bytes),
    )


def of_park(holder: Holder, work: Sequence[str]) -> Cost:
    """Return the cost of moving tensors beside that background work. With none, it is nothing."""
    return _cost(
        f"Park {holder.label}?",
        [background_work_note(work), _BACKGROUND_RISK] if work else [],
        freed_bytes=holder.memory.movable_bytes if holder.memory else None,
        confirmation=confirmation_of("park", tuple(work)),
    )


def drop_confirmation(names: Sequence[str], history: bool, cells_run: int) -> str:
    """Return a drop's confirmation, which expires when the kernel runs another cell."""
    return confirmation_of("drop", sorted(set(names)), history, cells_run)


def _cost(question: str, consequences: Iterable[object], **fields: Any) -> Cost:
    """Make a cost from those of the consequences that are sentences. The rest do not apply."""
    sentences = tuple(
        sentence for sentence in consequences if sentence and isinstance(sentence, str)
    )
    return Cost(question=question, consequences=sentences, message=" ".join(sentences), **fields)


def _roots(processes: Collection[Process]) -> list[Process]:
    """Return those that none of the others has started."""
    among = set(processes)
    return [process for process in processes if among.isdisjoint(process.ancestors)]


def _head(snapshot: Snapshot, holder: Holder) -> Process | None:
    """Return the process that a holder is named after, such as a kernel's own."""
    if (account := snapshot.accounts.get(holder.id)) is None:
        return None
    owner = account.owner
    return snapshot.member(holder.id, owner.root.pid) if owner.root else owner.head


def _is_kernel(snapshot: Snapshot, holder: Holder) -> bool:
    head = _head(snapshot, holder)
    return holder.kernel is not None or bool(head and head.program.connection_file)


def _ends_whole(snapshot: Snapshot, holder: Holder, targets: Collection[Process]) -> bool:
    """Return whether stopping these processes ends the holder itself, and not just its jobs."""
    if holder.kind in ("kernel", "terminal"):
        return False
    head = _head(snapshot, holder)
    return head is None or head in targets


def _stops_with(process: Process, kernel: Process | None) -> bool:
    """Return whether a process ends with the kernel, as its descendants in its session do."""
    lineage = process.lineage()
    if kernel is None or kernel not in lineage or process.session != kernel.session:
        return False
    return all(ancestor.alive for ancestor in lineage[: lineage.index(kernel)])


def _with_size(variable: Variable) -> str:
    return f"{variable.name} ({format_bytes(variable.bytes)})"


def _job_list(jobs: Sequence[Job]) -> str:
    named = []
    for job in jobs[: 2 * _MOST_NAMED]:
        size = _total_bytes([job])
        amount = f", {format_bytes(size)}" if size else ""
        named.append(f"{job.name} (PID {job.pid}{amount})")
    rest = len(jobs) - len(named)
    return ", ".join(named) + (f" and {rest} more" if rest else "")


def _total_bytes(jobs: Sequence[Job]) -> int | None:
    sizes = [usage.bytes for job in jobs for usage in job.usage]
    return None if None in sizes else sum(size or 0 for size in sizes)
