"""Release, drop, restart and shutdown, for this server's kernels."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from jupyter_core.utils import ensure_async

from ..kernels.registry import KernelRegistry
from ..model import Outcome
from . import outside
from .measure import measure
from .request import Job

_FROZEN = "gc.freeze() may be keeping it. Run gc.unfreeze(), and then Release."


class KernelActions:
    def __init__(self, registry: KernelRegistry, session_manager: Any) -> None:
        self._registry = registry
        self._sessions = session_manager

    async def release(self, job: Job) -> Outcome:
        if job.holder.kind != "kernel":
            return await outside.release(job)
        launch = self._registry.launch_of(job.holder.id)
        await launch.work("release", caches_only=job.request.caches_only, gpus=job.request.gpus)
        outcome = await measure(job, f"Released {job.holder.label}.")
        if job.holder.note and not outcome.freed_bytes:
            return Outcome(outcome.freed_bytes, f"{outcome.message} {job.holder.note}")
        return outcome

    async def drop(self, job: Job) -> Outcome:
        names, history = list(job.request.names), job.request.history
        reply = await self._registry.launch_of(job.holder.id).work(
            "drop", names=names, history=history, gpu_is_quiet=job.holder.state == "idle"
        )
        done = f"Dropped {', '.join(names + ['the history'] * history)} in {job.holder.label}."
        if holders := [*reply["still_held_by"], *filter(None, [reply["kept_by"]])]:
            done += f" Some of that memory is still held by {', '.join(holders)}."
        outcome = await measure(job, done)
        if reply["frozen"] and not (holders or outcome.freed_bytes):
            return replace(outcome, message=f"{outcome.message} {_FROZEN}")
        return outcome

    async def restart(self, job: Job) -> Outcome:
        ready = await ensure_async(self._registry.managers.restart_kernel(job.holder.kernel_id))
        if inspect.isawaitable(ready):
            await ready
        return await measure(job, f"Restarted {job.holder.label}.", vacates=True)

    async def shutdown(self, job: Job) -> Outcome:
        kernel_id = job.holder.kernel_id
        sessions = await ensure_async(self._sessions.list_sessions())
        if session := next((s for s in sessions if s["kernel"]["id"] == kernel_id), None):
            await ensure_async(self._sessions.delete_session(session["id"]))
        else:
            await ensure_async(self._registry.managers.shutdown_kernel(kernel_id))
        return await measure(job, f"Shut down {job.holder.label}.", vacates=True)
