"""What an action would lose, in the words of the question that is asked before it.

Nothing here touches the machine. A cost's ``confirmation`` stands for what it says, so an action
that carries it is refused once that no longer holds.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..allowed import is_working
from ..attribution.processes import Process
from ..attribution.programs import is_helper
from ..attribution.survey import Snapshot
from ..model import Action, Cost, Holder, Job, Variable
from ..units import format_bytes

_MOST_NAMED = 3
_WORK_STOPS = "It is working right now, and that work will stop."
_HISTORY = (
    "The results kept in Out and the last traceback will be deleted. After an interrupt, that "
    "traceback may hold the only copy of a model. What the notebook shows stays."
)


def confirmation_of(*facts: object) -> str:
    return hashlib.blake2s(repr(facts).encode(errors="replace"), digest_size=12).hexdigest()


def of_end(
    snapshot: Snapshot, holder: Holder, chosen: Collection[Process], *, working: bool | None
) -> Cost:
    """``working`` is ``None`` where that cannot be told."""
    jobs = snapshot.jobs(holder.id, chosen)
    within = holder.kind in ("kernel", "terminal")
    subject = jobs[0].name if len(jobs) == 1 else f"{len(jobs)} jobs"
    stays = {"kernel": "The kernel and its variables stay.", "terminal": "The terminal stays."}
    consequences = [
        {True: _WORK_STOPS, None: "It may be working right now."}.get(working),
        holder.origin and f"It is left over from {holder.origin}.",
        f"This terminates {_listed(jobs) or 'it'}, and whatever has not been saved there is lost.",
        stays.get(holder.kind),
    ]
    return _cost(
        f"End {subject} in {holder.label}?" if within else f"End {holder.label}?",
        consequences,
        freed_bytes=_total(jobs),
        confirmation=confirmation_of("end", sorted(p.key for p in chosen), working is False),
        working=working is not False,
        jobs=jobs,
    )


def of_restart(
    snapshot: Snapshot,
    holder: Holder,
    action: Action,
    kernel: Process | None,
    cells_run: int,
    variables: Sequence[Variable],
) -> Cost:
    """Or of a shutdown. ``kernel`` is the kernel's own process, if that is on this machine."""
    on_gpu = snapshot.sizes(holder.id)
    others = [
        process
        for process in (snapshot.members.get(holder.id, ()) if kernel else ())
        if kernel and process.alive and process not in kernel.lineage()
        if process in on_gpu or not is_helper(process.program)
    ]
    stopping = snapshot.jobs(holder.id, [p for p in others if _stops_with(p, kernel)])
    surviving = snapshot.jobs(holder.id, [p for p in others if not _stops_with(p, kernel)])
    named = ", ".join(map(_sized, variables[:_MOST_NAMED]))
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
        stopping and f"This also stops {_listed(stopping)}.",
        surviving and f"Detached from the kernel, {_listed(surviving)} may go on running.",
        len(paths) > 1 and f"This kernel is shared by {', '.join(paths)}.",
    ]
    working = is_working(holder)
    # Cells and their commands come and go in a working kernel, which could never be confirmed.
    told = (sorted(job.pid for job in stopping if job.usage),) if working else (cells_run, stopping)
    return _cost(
        f"{'Restart' if action == 'restart' else 'Shut down'} {holder.label}?",
        consequences,
        freed_bytes=None if holder.bytes is None else holder.bytes - (_total(surviving) or 0),
        confirmation=confirmation_of(action, working, *told),
        working=working,
        variables=tuple(variables),
        jobs=stopping,
    )


def of_drop(
    holder: Holder, names: Sequence[str], history: bool, cells_run: int, preview: Mapping[str, Any]
) -> Cost:
    """``preview`` is the agent's, with that of a ``wider`` drop which would free it all."""
    variables = tuple(map(Variable.from_report, preview["variables"]))
    by_name = {variable.name: variable for variable in variables}
    listed = ", ".join(_sized(by_name[name]) if name in by_name else name for name in names)
    plural = "s" * (len(names) > 1)
    wider = preview.get("wider")
    sharers = [name for name in wider["names"] if name not in names] if wider else []
    sharers += ["the history"] * bool(wider and wider["history"] and not history)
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


def drop_confirmation(names: Sequence[str], history: bool, cells_run: int) -> str:
    return confirmation_of("drop", sorted(set(names)), history, cells_run)


def _cost(question: str, consequences: Iterable[object], **fields: Any) -> Cost:
    said = tuple(sentence for sentence in consequences if sentence and isinstance(sentence, str))
    return Cost(question=question, consequences=said, message=" ".join(said), **fields)


def _stops_with(process: Process, kernel: Process | None) -> bool:
    """ipykernel ends those of its descendants that are in its session."""
    lineage = process.lineage()
    if kernel is None or kernel not in lineage or process.session != kernel.session:
        return False
    return all(ancestor.alive for ancestor in lineage[: lineage.index(kernel)])


def _sized(variable: Variable) -> str:
    return f"{variable.name} ({format_bytes(variable.bytes)})"


def _listed(jobs: Sequence[Job]) -> str:
    named = [
        f"{job.name} (PID {job.pid}{f', {format_bytes(size)}' if size else ''})"
        for job in jobs[: 2 * _MOST_NAMED]
        for size in [_total([job])]
    ]
    rest = len(jobs) - len(named)
    return ", ".join(named) + (f" and {rest} more" if rest else "")


def _total(jobs: Sequence[Job]) -> int | None:
    sizes = [usage.bytes for job in jobs for usage in job.usage]
    return None if None in sizes else sum(size or 0 for size in sizes)
