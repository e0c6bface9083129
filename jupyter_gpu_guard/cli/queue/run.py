"""Runs one notebook's cells, saves its outputs as they come, and says why it failed."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from ...concurrency import is_set_within
from ...diagnosis.advice.cell_notices import in_one_line
from ...diagnosis.advice.explanations import Cell
from ...guard import Guard, answers
from ...model import Finding, GoneError
from .job import Job

_SAVE_SECONDS = 2
_AGENT_SECONDS = 10
_EXPLANATION_SECONDS = 3
_LONGEST_CAUSE = 200
_SILENT_LOG = logging.Logger("nbclient", logging.CRITICAL)  # noqa: LOG001 (the table says it all)


class KernelStartError(Exception):
    """The kernel died or stayed silent before any cell was sent."""


class _Client(NotebookClient):
    """An nbclient that notes when the notebook has changed."""

    has_unsaved_output = True

    def process_message(self, *args: Any, **kwargs: Any) -> Any:
        self.has_unsaved_output = True
        return super().process_message(*args, **kwargs)


class Run:
    """One run of one notebook, in a kernel that has been started for it."""

    def __init__(
        self, guard: Guard, job: Job, manager: Any, kernel_id: str, say: Callable[[str], None]
    ) -> None:
        self._guard, self._job, self._manager = guard, job, manager
        self._kernel_id = kernel_id
        self._say = say
        self._is_stopping = False
        self._client = _Client(job.notebook, manager, timeout=None, log=_SILENT_LOG)

    async def to_the_end(self) -> None:
        """Run the cells until one fails, and record the result in the job."""
        is_over = asyncio.Event()
        saving = asyncio.ensure_future(self._save_until(is_over))
        running = asyncio.ensure_future(self._run_cells())
        try:
            # nbclient takes its own cancellation for the kernel's death.
            await asyncio.wait([running])
            running.result()
        finally:
            is_over.set()
            self._is_stopping = True
            running.cancel()
            await asyncio.wait([running])
            if self._client.kc:
                self._client.kc.stop_channels()
            await saving

    async def _run_cells(self) -> None:
        client, job, guard = self._client, self._job, self._guard
        await guard.monitor.fresh()  # Which begins to put the agent in.
        launch = guard.registry.kernels[self._kernel_id].launch
        channels = client.kc = self._manager.client()
        channels.start_channels(hb=False)
        try:
            await channels.wait_for_ready(timeout=client.startup_timeout)
        except RuntimeError as error:
            raise KernelStartError(error) from None
        channels.allow_stdin = False
        info = await channels.kernel_info(reply=True)
        job.notebook.metadata.language_info = info["content"]["language_info"]
        if launch and self._manager.kernel_spec.language.lower() == "python":
            await launch.agent.wait_until_installed(_AGENT_SECONDS)

        cells = [(i, cell) for i, cell in enumerate(job.notebook.cells) if cell.cell_type == "code"]
        for number, (index, cell) in enumerate(cells, 1):
            self._say(f"cell {number} of {len(cells)}")
            try:
                await client.async_execute_cell(cell, index, client.code_cells_executed + 1)
            except CellExecutionError as error:
                finding = await self._explain_error(cell, error)
                self._fail(cell, number, finding, f"{error.ename}: {error.evalue}")
            except DeadKernelError:
                if self._is_stopping:
                    return
                status = await self._manager.provisioner.poll()
                finding = await self._explain_death(status)
                self._fail(cell, number, finding, f"The kernel died with status {status}.")
            await guard.monitor.fresh()  # A short cell can come and go between two readings.
            job.peak_bytes = (launch and launch.peak_bytes) or None
            if job.result == "failed":
                return
        job.result = "done"

    def _fail(self, cell: Any, number: int, finding: Finding | None, otherwise: str) -> None:
        """Record a cell's failure in the job, and add the explanation to the cell's output."""
        cause = finding.summary if finding else otherwise.partition("\n")[0][:_LONGEST_CAUSE]
        self._job.result, self._job.cause = "failed", f"Cell {number}: {cause}"
        if finding or not any(output.output_type == "error" for output in cell.outputs):
            text = f"GPU Guard: {in_one_line(finding) if finding else otherwise}\n"
            cell.outputs.append(nbformat.v4.new_output("stream", name="stderr", text=text))

    async def _explain_error(self, cell: Any, error: CellExecutionError) -> Finding | None:
        lines = (line for output in cell.outputs for line in output.get("traceback", ()))
        text = "\n".join([*lines, f"{error.ename}: {error.evalue}"])
        with suppress(GoneError):
            failed = Cell(cell.source, cell.execution_count)
            return await answers.explain_output(self._guard, self._kernel_id, text, failed)
        return None

    async def _explain_death(self, status: int | None) -> Finding | None:
        self._guard.end_launch(self._kernel_id, status)
        deadline = time.monotonic() + _EXPLANATION_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(0.1)
            if (kernel := await answers.kernel_status(self._guard, self._kernel_id)).crashed:
                return kernel.diagnosis
        return None

    async def _save_until(self, is_over: asyncio.Event) -> None:
        client, job = self._client, self._job
        while True:
            is_last = await is_set_within(is_over, _SAVE_SECONDS)
            if client.has_unsaved_output or is_last:
                client.has_unsaved_output = False
                client.set_widgets_metadata()
                try:
                    await job.save_notebook()
                except OSError as error:
                    client.has_unsaved_output = True  # A full disk may have room again later.
                    if is_last:
                        job.result, job.cause = "failed", f"It was not saved: {error.strerror}."
            if is_last:
                return
