"""Actions on holders that are not this server's kernels."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..attribution.processes import Process
from ..concurrency import in_thread
from ..kernels.link import AgentLink
from ..model import Outcome, RefusedError
from .measure import measure
from .request import Job

_POLITE_SECONDS = 5
_INSTALL_SECONDS = 5
_RELEASE_SECONDS = 120


async def end(job: Job) -> Outcome:
    holder, name = job.holder, job.holder.label
    members = job.before.members.get(holder.id, ())
    if job.request.pids or holder.kind in ("terminal", "kernel"):
        # A terminal's shell stays, and so does whatever else runs in it, such as an editor.
        chosen = _chosen(job)
        members = [process for process in members if not chosen.isdisjoint(process.lineage())]
        named = ", ".join(sorted({process.program.label for process in chosen}))
        if holder.kind in ("terminal", "kernel"):
            name = f"{named if job.request.pids else 'the GPU job'} in {name}"
        else:
            name = named
    await in_thread(lambda: _terminate(members))
    if any(process.handle() for process in members):
        raise RefusedError("failed", f"Killed {name}, but it has not exited.")
    return await measure(job, f"Ended {name}.", vacates=set(members))


def _chosen(job: Job) -> set[Process]:
    holder, pids = job.holder, set(job.request.pids)
    on_gpu = set(job.before.sizes(holder.id))
    if holder.kernel:
        children = {child.pid for child in holder.kernel.children}
        if not pids or (pids & set(holder.pids)) - children:
            advice = "Name the child processes to end, or restart the kernel."
            raise RefusedError("unsupported", f"{holder.label} itself cannot be ended. {advice}")
    if gone := pids - {process.pid for process in on_gpu}:
        listed = ", ".join(map(str, sorted(gone)[:5]))
        raise RefusedError("changed", f"PID {listed} is no longer a GPU process of {holder.label}.")
    return {process for process in on_gpu if not pids or process.pid in pids}


def _terminate(members: Sequence[Process]) -> None:
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in members:
            with suppress(psutil.Error):
                if handle := process.handle():
                    stop(handle)
        deadline = time.monotonic() + _POLITE_SECONDS
        while any(process.handle() for process in members) and time.monotonic() < deadline:
            time.sleep(0.05)


async def release(job: Job) -> Outcome:
    """Reach a kernel of VS Code, Spyder or another server through its connection file."""
    head = job.before.accounts[job.holder.id].owner.head
    assert head
    assert head.program.connection_file
    with link_to(head.program.connection_file, head.pid) as link:
        link.watch(lambda message: None)  # For the agent's questions.
        try:
            await asyncio.wait_for(link.install(), _INSTALL_SECONDS)
        except TimeoutError:
            raise RefusedError("busy", f"{job.holder.label} is running a cell.") from None
        await link.ask("release", within=_RELEASE_SECONDS, caches_only=job.request.caches_only)
    return await measure(job, f"Released {job.holder.label}.")


def link_to(connection_file: str, pid: int) -> AgentLink:
    try:
        path = Path(psutil.Process(pid).cwd(), connection_file)
        return AgentLink(json.loads(path.read_bytes()))
    except (OSError, ValueError, psutil.Error) as error:
        raise RefusedError("unreachable", f"Cannot connect to the kernel: {error}") from None
