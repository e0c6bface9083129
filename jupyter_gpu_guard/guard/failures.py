"""Explains failed cells and dead kernels, from the machine's state at that moment."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psutil

from .. import storage
from ..attribution.marks import server_of
from ..attribution.processes import verified
from ..attribution.survey import Snapshot
from ..concurrency import Tasks, in_thread
from ..diagnosis.facts import Facts, gather_facts
from ..diagnosis.host import HostMemory, host_memory
from ..kernels.kernel import Kernel
from ..kernels.launch import Event, Launch
from ..model import Finding, RefusedError, State
from ..monitor.monitor import Monitor
from ..monitor.parts import parts_of, variables_of
from ..settings import GpuGuardSettings
from ..visible_devices import VISIBLE
from .explanations import Cell, Explanation, Explanations

# The page reports a failure again, with more text, moments after the server has seen it.
_SAME_FAILURE_SECONDS = 3
_RELAY_FLUSH_SECONDS = 0.5
_CELL_END_SECONDS = 1
_LOOK_SECONDS = 6


@dataclass
class _Witness:
    """What has been seen of one launch."""

    kernel: Kernel
    launch: Launch
    tail_file: Path | None = None
    last_alive: tuple[Snapshot, HostMemory] | None = None
    failure: tuple[float, asyncio.Task[Facts]] | None = None
    #: By cell and signature.
    explaining: dict[tuple[Cell, int], asyncio.Task[Finding | None]] = field(default_factory=dict)
    slow_causes: set[str] = field(default_factory=set)
    cell_over: asyncio.Event = field(default_factory=asyncio.Event)


class Failures:
    def __init__(
        self,
        monitor: Monitor,
        settings: GpuGuardSettings,
        tasks: Tasks,
        explanations: Explanations,
    ) -> None:
        self._monitor = monitor
        self._settings = settings
        self._tasks = tasks
        self._explanations = explanations
        self._witnesses: dict[str, _Witness] = {}

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        if event == "launched":
            self._witnesses[launch.id] = _Witness(kernel, launch)
        elif event == "agent_ready" and self._settings.capture_stderr:
            self._tasks.start(self._capture(self._witnesses[launch.id]))
        elif event == "framework_imported":
            self._tasks.start(self._notice_cpu_fallback(self._witnesses[launch.id]))
        elif event == "cell_started":
            self._witnesses[launch.id].failure = None
            self._witnesses[launch.id].cell_over.clear()
        elif event == "cell_entered":
            self._witnesses[launch.id].explaining.clear()
        elif event == "cell_ended":
            self._witnesses[launch.id].cell_over.set()
        elif event == "cell_failed":
            self._tasks.start(
                self.explain(kernel, launch.last_error, Cell(launch.last_source, launch.last_count))
            )
        elif event == "ended":
            witness = self._witnesses.pop(launch.id)
            if launch.returncode and launch.link:
                self._tasks.start(self._explain_death(witness))
            elif witness.tail_file:
                witness.tail_file.unlink(missing_ok=True)

    def on_reading(self, snapshot: Snapshot) -> None:
        watched = [w for w in self._witnesses.values() if w.launch.imported_framework]
        if watched and snapshot.state.status == "ok":
            seen = snapshot, host_memory()
            for witness in watched:
                # A death is noticed seconds late, and a reading since then would miss its memory.
                if verified(witness.launch.root.pid, witness.launch.root.started):
                    witness.last_alive = seen

    async def explain(self, kernel: Kernel, text: str, cell: Cell) -> Finding | None:
        # Loading the signatures takes time that a server's start should not pay.
        from ..diagnosis.signatures import recognise

        witness = self._witnesses.get(kernel.holder_id)
        if witness is None or (match := await in_thread(partial(recognise, text))) is None:
            return None
        # The page sends what a failed cell printed, which seldom tells more than its error did.
        if earlier := witness.explaining.get((cell, id(match.signature))):
            return await asyncio.shield(earlier)
        task = self._tasks.start(self._diagnose(witness, text, cell, match.signature.slow))
        if cell.execution_count is not None:
            witness.explaining[cell, id(match.signature)] = task
        return await asyncio.shield(task)

    async def _diagnose(
        self, witness: _Witness, text: str, cell: Cell, slow: bool
    ) -> Finding | None:
        from ..diagnosis.diagnose import diagnose

        if not witness.failure or time.monotonic() - witness.failure[0] > _SAME_FAILURE_SECONDS:
            witness.failure = time.monotonic(), self._tasks.start(self._facts_now(witness))
        facts = replace(await asyncio.shield(witness.failure[1]), source=cell.source)
        finding = await in_thread(partial(diagnose, text, facts))
        if finding and slow:
            if finding.cause in witness.slow_causes:
                return None
            witness.slow_causes.add(finding.cause)
        if finding and not witness.launch.ended:
            self._explanations.add(witness.kernel, Explanation(finding, cell))
        return finding

    async def _facts_now(self, witness: _Witness) -> Facts:
        launch = witness.launch
        facts = await _gather(launch, (await self._monitor.fresh()).state)
        with suppress(RefusedError, TimeoutError):
            # An error is published just before its cell ends, and until then the agent refuses.
            await asyncio.wait_for(witness.cell_over.wait(), _CELL_END_SECONDS)
            report = await launch.work("inspect", within=_LOOK_SECONDS)
            await launch.refresh_status()
            devices = launch.devices(facts.state.gpus, report)
            return replace(
                facts,
                variables=variables_of(report),
                parts=parts_of(facts.holder, devices, report) if facts.holder else (),
                traceback_bytes=report["traceback_bytes"],
                history_bytes=report["history_bytes"],
            )
        return facts

    async def _notice_cpu_fallback(self, witness: _Witness) -> None:
        from ..diagnosis.doctor import Environment, cpu_fallback

        launch = witness.launch
        if launch.environment.get(VISIBLE) == "-1" != launch.inherited.get(VISIBLE):
            return  # The user chose the CPU for this notebook.
        with suppress(RefusedError):
            await launch.refresh_status()
            imported = launch.status.get("frameworks", ())
            inside = await launch.ask("environment", within=None)
            environment = Environment(inside["executable"], inside["environ"], inside["sys_path"])
            facts = await _gather(launch, (await self._monitor.recent()).state)
            facts = replace(facts, environment=environment.variables)
            finding = await in_thread(partial(cpu_fallback, facts, environment, imported))
            if finding and not (witness.failure or launch.ended or witness.slow_causes):
                witness.slow_causes.add(finding.cause)
                self._explanations.add(witness.kernel, Explanation(finding, on_cpu=True))

    async def _capture(self, witness: _Witness) -> None:
        with suppress(RefusedError, OSError):
            _remove_abandoned_tails()
            witness.tail_file = storage.runtime_directory() / f"stderr-{witness.launch.id}.log"
            await witness.launch.ask("capture_stderr", within=None, path=str(witness.tail_file))

    async def _explain_death(self, witness: _Witness) -> None:
        from ..diagnosis.diagnose import diagnose

        tail = ""
        if witness.tail_file:
            try:
                await asyncio.sleep(_RELAY_FLUSH_SECONDS)
                with suppress(OSError):
                    tail = witness.tail_file.read_text(encoding="utf-8", errors="replace")
            finally:
                witness.tail_file.unlink(missing_ok=True)
        snapshot, host = witness.last_alive or (await self._monitor.recent(), None)
        facts = replace(
            await _gather(witness.launch, snapshot.state),
            observed_at=snapshot.at,
            witnessed=host is not None,
            returncode=witness.launch.returncode,
            host_before_death=host,
        )
        if finding := diagnose(tail, facts):
            explanation = Explanation(finding, crashed=True)
            self._explanations.add(witness.kernel, explanation)


def _remove_abandoned_tails() -> None:
    """A server that is killed leaves its kernels' files behind."""
    for path in storage.runtime_directory().glob("stderr-*.log"):
        server = server_of(path.stem.removeprefix("stderr-"))
        if server and not psutil.pid_exists(server):
            path.unlink(missing_ok=True)


async def _gather(launch: Launch, state: State) -> Facts:
    facts = await in_thread(
        partial(gather_facts, state, launch.root.pid, launch.cuda_environment())
    )
    allowed = launch.gpus_to_suggest(state.gpus)
    return replace(facts, witnessed=True, holder_id=launch.id, allowed_gpus=allowed)
