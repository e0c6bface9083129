"""The kernels that a queue starts, as the source for its guard."""

from __future__ import annotations

import os
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from jupyter_client.manager import AsyncKernelManager

from ..attribution.marks import LAUNCH_VARIABLE, new_mark
from ..guard import Guard
from ..headless.host import NoKernels
from ..kernels.source import Listing, Origin
from .job import Job


class QueueKernels(NoKernels):
    def __init__(self) -> None:
        self._running: dict[str, tuple[Listing, Any]] = {}

    async def listings(self) -> Sequence[Listing]:
        return [listing for listing, _ in self._running.values()]

    async def shut_down(self, kernel_id: str) -> None:
        await self._running[kernel_id][1].provisioner.kill()

    @asynccontextmanager
    async def started(
        self, guard: Guard, job: Job, manager: Any, selection: Mapping[str, str]
    ) -> AsyncIterator[str]:
        """A kernel in the notebook's directory, as in JupyterLab, and its id."""
        mark = new_mark("kernel")
        inherited = {**os.environ, **selection, "JPY_SESSION_NAME": str(job.source)}
        origin = Origin(mark, inherited, {}, job.source)
        placed = guard.variables_for_launch(mark, origin)
        environment = {**inherited, **placed, LAUNCH_VARIABLE: mark}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        try:
            await manager.start_kernel(env=environment, cwd=job.source.parent, **quiet)
            listing = Listing(
                mark,
                getattr(manager.provisioner, "pid", None),
                replace(origin, environment=environment),
                manager.connection_file,
                manager.get_connection_info(),
                speaks_python=manager.kernel_spec.language.lower() == "python",
                paths=(job.source.as_posix(),),
                connections=1,
            )
            self._running[mark] = listing, manager
            yield mark
        finally:
            try:
                if manager.has_kernel:  # Politely, so that files of a finished run are flushed.
                    await manager.shutdown_kernel(now=job.result == "stopped")
            finally:
                self._running.pop(mark, None)
                await guard.registry.sync()


def manager_for(job: Job) -> AsyncKernelManager:
    """Or ``NoSuchKernel``."""
    name = job.notebook.metadata.get("kernelspec", {}).get("name") or "python3"
    manager = AsyncKernelManager(kernel_name=name)
    assert manager.kernel_spec
    return manager
