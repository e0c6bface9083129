"""Explains failed cells and dead kernels, from the machine's state at that moment."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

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

# The page reports a failure again, with more text, moments after the server has seen it.
_SAME_FAILURE_SECONDS = 3
_RELAY_FLUSH_SECONDS = 0.5
_CELL_END_SECONDS = 1
_LOOK_SECONDS = 6


@dataclass
class Diagnosis:
    finding: Finding
    crashed: bool = False
    #: Nothing failed, but a framework that was imported will run on the CPU.
    on_cpu: bool = False
    dismissed: bool = False


@dataclass
class _Witness:
    """What has been seen of one launch."""

    kernel: Kernel
    launch: Launch
    tail_file: Path | None = None
    last_alive: tuple[Snapshot, HostMemory] | None = None
    failure: tuple[float, asyncio.Task[Facts]] | None = None
    slow_causes: set[str] = field(default_factory=set)
    cell_over: asyncio.Event = field(default_factory=asyncio.Event)


class Failures:
    def __init__(
        self,
        monitor: Monitor,
        settings: GpuGuardSettings,
        tasks: Tasks,
        announce: Callable[[str], None],
    ) -> None:
        self.latest: WeakKeyDictionary[Kernel, Diagnosis] = WeakKeyDictionary()
        self._monitor = monitor
        self._settings = settings
        self._tasks = tasks
        self._announce = announce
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
        elif event == "cell_ended":
            self._witnesses[launch.id].cell_over.set()
        elif event == "cell_failed":
            self._tasks.start(self.explain(kernel, launch.last_error, launch.last_source))
        elif event == "ended":
            witness = self._witnesses.pop(launch.id)
            self.latest.pop(kernel, None)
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

    async def explain(self, kernel: Kernel, text: str, source: str) -> Finding | None:
        # Loading the signatures takes time that a server's start should not pay.
        from ..diagnosis.diagnose import diagnose
        from ..diagnosis.signatures import recognise

        witness = self._witnesses.get(kernel.holder_id)
        if witness is None or (match := await in_thread(partial(recognise, text))) is None:
            return None
        if not witness.failure or time.monotonic() - witness.failure[0] > _SAME_FAILURE_SECONDS:
            witness.failure = time.monotonic(), self._tasks.start(self._facts_now(witness))
        facts = replace(await asyncio.shield(witness.failure[1]), source=source)
        finding = await in_thread(partial(diagnose, text, facts))
        if finding and match.signature.slow:
            if finding.cause in witness.slow_causes:
                return None
            witness.slow_causes.add(finding.cause)
        if finding and not witness.launch.ended:
            self._publish(kernel, Diagnosis(finding))
        return finding

    async def _facts_now(self, witness: _Witness) -> Facts:
        launch = witness.launch
        facts = await _gather(launch, (await self._monitor.fresh()).state)
        with suppress(RefusedError, TimeoutError):
            # An error is published just before its cell ends, and until then the agent refuses.
            await asyncio.wait_for(witness.cell_over.wait(), _CELL_END_SECONDS)
            report = await launch.work("inspect", within=_LOOK_SECONDS)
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
                self._publish(witness.kernel, Diagnosis(finding, on_cpu=True))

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
            self._publish(witness.kernel, Diagnosis(finding, crashed=True))

    def _publish(self, kernel: Kernel, diagnosis: Diagnosis) -> None:
        self.latest[kernel] = diagnosis
        self._announce(kernel.id)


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
