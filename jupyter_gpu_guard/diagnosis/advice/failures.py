"""Explains failed cells and dead kernels, from the machine's state at that moment."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psutil

from ... import storage
from ...attribution.marks import server_of
from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks, import_in_thread, in_thread
from ...driver.host_memory import HostMemory, host_memory
from ...identity import start_of
from ...kernels.kernel import Kernel
from ...kernels.launch import Event, Launch
from ...kernels.link import Message
from ...kernels.monitor.monitor import Monitor
from ...kernels.monitor.parts import parts_of, variables_of
from ...kernels.registry import KernelRegistry
from ...model import CONTEXT_BYTES, Finding, Holder, RefusedError
from ...settings import GpuGuardSettings
from ...units import MIB, NOTICEABLE_BYTES
from ..facts import Facts, PoolLimit, gather_facts
from .denials import Denials, with_denial
from .explanations import Cell, Explanation, Explanations

# The page reports a failure again, with more text, moments after the server has seen it.
_SAME_FAILURE_SECONDS = 3
_RELAY_FLUSH_SECONDS = 0.5
_CELL_END_SECONDS = 1
_SCAN_SECONDS = 6
_SCAN_FROM_BYTES = 16 * MIB


@dataclass
class _Evidence:
    """What has been seen of one launch."""

    kernel: Kernel
    launch: Launch
    #: Where the end of its standard error is kept.
    tail_file: Path | None = None
    last_alive: tuple[Snapshot, HostMemory] | None = None
    #: When its latest cell failed, and the task that gathers the facts of that moment.
    failure: tuple[float, asyncio.Task[Facts]] | None = None
    #: By cell and signature.
    explaining: dict[tuple[Cell, int], asyncio.Task[Finding | None]] = field(default_factory=dict)
    #: The causes of a silent fallback to the CPU that it has been told of, each only once.
    slow_causes: set[str] = field(default_factory=set)
    error_count: int = 0
    cell_over: asyncio.Event = field(default_factory=asyncio.Event)


class Failures:
    """Gathers evidence on each launch, and adds an explanation when a cell fails or it dies."""

    def __init__(
        self,
        registry: KernelRegistry,
        monitor: Monitor,
        settings: GpuGuardSettings,
        tasks: Tasks,
        explanations: Explanations,
        denials: Denials,
    ) -> None:
        self._denials = denials
        self._monitor = monitor
        self._settings = settings
        self._tasks = tasks
        self._explanations = explanations
        self._by_launch: dict[str, _Evidence] = {}
        self._recording: asyncio.Task[None] | None = None
        registry.events.connect(self.on_event)
        monitor.readings.connect(self.on_reading)

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        """Follow a launch from its start to its end, and react to its failures."""
        if event == "launched":
            self._by_launch[launch.id] = _Evidence(kernel, launch)
        elif event == "agent_ready" and self._settings.capture_stderr:
            if not kernel.listing.outside:  # Only its own program hears how it died.
                self._tasks.start(self._capture(self._by_launch[launch.id]))
        elif event == "framework_imported":
            self._tasks.start(self._notice_cpu_fallback(self._by_launch[launch.id]))
        elif event == "cell_started":
            self._by_launch[launch.id].failure = None
            self._by_launch[launch.id].cell_over.clear()
        elif event == "cell_entered":
            self._by_launch[launch.id].explaining.clear()
        elif event == "cell_ended":
            self._by_launch[launch.id].cell_over.set()
        elif event == "cell_failed":
            self._by_launch[launch.id].error_count += 1
            self._tasks.start(
                self.explain(
                    kernel,
                    launch.cells.last_error,
                    Cell(launch.cells.last_source, launch.cells.last_count),
                )
            )
        elif event == "ended":
            evidence = self._by_launch.pop(launch.id)
            if launch.returncode and launch.agent.link:
                self._tasks.start(self._explain_death(evidence))
            elif evidence.tail_file:
                in_thread(partial(_take_tail, evidence.tail_file))

    def on_reading(self, snapshot: Snapshot) -> None:
        """Keep the reading for each kernel that uses a GPU framework, in case it dies."""
        watched = [e for e in self._by_launch.values() if e.launch.agent.imported_framework]
        is_recording = self._recording is not None and not self._recording.done()
        if watched and snapshot.state.status == "ok" and not is_recording:
            self._recording = self._tasks.start(self._record(watched, snapshot))

    async def _record(self, watched: list[_Evidence], snapshot: Snapshot) -> None:
        self._explanations.note_host(await _record_last_alive(watched, snapshot))

    async def explain(self, kernel: Kernel, text: str, cell: Cell) -> Finding | None:
        """Return the finding for a cell's error or output, and keep it as an explanation."""
        # Loading the signatures takes time that a server's start should not pay.
        await import_in_thread("..diagnose", __package__)
        from ..cell_code import prints_only_the_past
        from ..signatures import recognise

        evidence = self._by_launch.get(kernel.holder_id)
        if evidence is None or (match := await in_thread(partial(recognise, text))) is None:
            return None
        has_failed = cell.execution_count == evidence.launch.cells.last_failed_count
        is_only_printed = not (has_failed or match.signature.slow)
        if is_only_printed and await in_thread(partial(prints_only_the_past, cell.source)):
            return None
        # The page sends what a failed cell printed, which seldom tells more than its error did.
        if earlier := evidence.explaining.get((cell, id(match.signature))):
            return await asyncio.shield(earlier)
        task = self._tasks.start(self._diagnose(evidence, text, cell, match.signature.slow))
        if cell.execution_count is not None:
            evidence.explaining[cell, id(match.signature)] = task
        return await asyncio.shield(task)

    async def _diagnose(
        self, evidence: _Evidence, text: str, cell: Cell, slow: bool
    ) -> Finding | None:
        from ..diagnose import diagnose

        denial = None if slow else self._denials.recent(evidence.launch.id)
        if not evidence.failure or time.monotonic() - evidence.failure[0] > _SAME_FAILURE_SECONDS:
            evidence.failure = time.monotonic(), self._tasks.start(self._facts_now(evidence))
        facts = replace(await asyncio.shield(evidence.failure[1]), source=cell.source)
        finding = await in_thread(partial(diagnose, text, facts))
        if finding and denial:
            finding = with_denial(finding, denial, facts)
        if finding and slow:
            if finding.cause in evidence.slow_causes:
                return None
            evidence.slow_causes.add(finding.cause)
        if finding and not evidence.launch.ended:
            self._explanations.add(evidence.kernel, Explanation(finding, cell, host=facts.host))
            self._tasks.start(self._measure_tracebacks(finding.holders))
        return finding

    async def _measure_tracebacks(self, holder_ids: Iterable[str]) -> None:
        """Find out what the last errors of these kernels keep, since a drop could free that."""
        launches = [self._by_launch[key].launch for key in holder_ids if key in self._by_launch]
        if failed := [each for each in launches if each.cells.last_failed_count is not None]:
            await asyncio.gather(*(launch.agent.measure_traceback() for launch in failed))
            await self._monitor.fresh(background=True)

    async def _facts_now(self, evidence: _Evidence) -> Facts:
        """Read the GPU, and ask the kernel what it holds if it is able to answer."""
        launch, count = evidence.launch, evidence.launch.cells.last_count
        facts = await _gather(launch, await self._monitor.fresh(confirm=True))
        with suppress(RefusedError, asyncio.TimeoutError):
            # An error is published just before its cell ends, and until then the agent refuses.
            await asyncio.wait_for(evidence.cell_over.wait(), _CELL_END_SECONDS)
            await launch.agent.refresh_status()
            launch.note_gpus(facts.state.gpus)
            facts = _with_choice_of_gpus(facts, launch)
            facts = replace(facts, run=launch.record.run(count), cells=launch.record.cells())
            devices = launch.devices(facts.state.gpus)
            limits = _limits(devices, facts.holder)
            cuda_failure = launch.agent.status.get("cuda_failure")
            facts = replace(facts, limits=limits, cuda_failure=cuda_failure)
            # A scan takes seconds, and finds nothing in a kernel that others have crowded out.
            if facts.holder and sum(d["live_bytes"] for d in devices.values()) < _SCAN_FROM_BYTES:
                return replace(
                    facts, parts=parts_of(facts.holder, devices, "It is too little to look for.")
                )
            report = await launch.agent.work("inspect", within=_SCAN_SECONDS)
            devices = launch.devices(facts.state.gpus, report)
            pinned = report["traceback_bytes"] if report["is_out_of_memory"] else 0
            read = await launch.agent.work("names_read", source=launch.cells.last_source)
            return replace(
                facts,
                names_read=frozenset(read["names"]),
                read_through=read["through"],
                variables=variables_of(report),
                parts=parts_of(facts.holder, devices, report) if facts.holder else (),
                traceback_bytes=report["traceback_bytes"],
                error_count=evidence.error_count,
                releasable_traceback_bytes=pinned if pinned >= NOTICEABLE_BYTES else 0,
                history_bytes=report["history_bytes"],
            )
        return facts

    async def _notice_cpu_fallback(self, evidence: _Evidence) -> None:
        """Explain why a framework that was just imported will run on the CPU, if it will."""
        await import_in_thread("..doctor", __package__)
        from ..doctor import Environment, cpu_fallback

        launch = evidence.launch
        with suppress(RefusedError):
            await launch.agent.refresh_status()
            if launch.chose_cpu:
                return
            imported = launch.agent.status.get("frameworks", ())
            inside = await launch.agent.ask("environment", within=None)
            environment = Environment(inside["executable"], inside["environ"], inside["sys_path"])
            facts = await _gather(launch, await self._monitor.recent())
            finding = await in_thread(partial(cpu_fallback, facts, environment, imported))
            if finding and not (evidence.failure or launch.ended or evidence.slow_causes):
                evidence.slow_causes.add(finding.cause)
                self._explanations.add(evidence.kernel, Explanation(finding, on_cpu=True))

    async def _capture(self, evidence: _Evidence) -> None:
        """Have the agent keep the end of the kernel's standard error, in case it crashes."""
        with suppress(RefusedError, OSError):
            evidence.tail_file = await in_thread(partial(_new_tail, evidence.launch.id))
            await evidence.launch.agent.work(
                "capture_stderr", within=None, path=str(evidence.tail_file)
            )

    async def _explain_death(self, evidence: _Evidence) -> None:
        await import_in_thread("..diagnose", __package__)
        from ..death import since
        from ..diagnose import diagnose

        tail = ""
        if evidence.tail_file:
            await asyncio.sleep(_RELAY_FLUSH_SECONDS)
            tail = await in_thread(partial(_take_tail, evidence.tail_file))
            tail = since(tail, evidence.launch.cells.last_boundary)
        snapshot, host = evidence.last_alive or (await self._monitor.recent(), None)
        facts = replace(
            await _gather(evidence.launch, snapshot),
            observed_at=snapshot.at,
            witnessed=host is not None,
            returncode=evidence.launch.returncode,
            host_before_death=host,
        )
        if finding := await in_thread(partial(diagnose, tail, facts)):
            explanation = Explanation(finding, crashed=True)
            self._explanations.add(evidence.kernel, explanation)


async def _record_last_alive(watched: list[_Evidence], snapshot: Snapshot) -> HostMemory:
    """Store the reading and the host's RAM with each launch that is still alive. Return the RAM."""

    def read() -> tuple[HostMemory, list[_Evidence]]:
        host = host_memory()
        # A death is noticed seconds late, and a reading since then would miss its memory.
        return host, [e for e in watched if start_of(e.launch.root.pid) == e.launch.root.started]

    host, alive = await in_thread(read)
    for evidence in alive:
        evidence.last_alive = snapshot, host
    return host


def _limits(devices: dict[str, Message], holder: Holder | None) -> dict[str, PoolLimit]:
    """Return the limits of a kernel's pools, by GPU."""
    limits = {}
    for gpu, device in devices.items():
        if limit := device["limit"]:
            size = device["reserved_bytes"]
            if limit["framework"] == "tensorflow":  # It does not report its pool's size.
                taken = holder.bytes_on(gpu) - CONTEXT_BYTES if holder else 0
                size = limit["bytes"] if limit["preallocated"] else max(size, taken)
            limits[gpu] = PoolLimit(limit["bytes"], device["live_bytes"], size, limit["framework"])
    return limits


def _take_tail(path: Path) -> str:
    """Return the captured standard error, and delete its file."""
    tail = ""
    with suppress(OSError):
        tail = path.read_text(encoding="utf-8", errors="replace")
        path.unlink()
    return tail


def _new_tail(launch_id: str) -> Path:
    """Return the path for a launch's standard error, and delete those of dead servers."""
    # A server that is killed leaves its kernels' files behind.
    for path in storage.runtime_directory().glob("stderr-*.log"):
        server = server_of(path.stem.removeprefix("stderr-"))
        if server and not psutil.pid_exists(server):
            path.unlink(missing_ok=True)
    return storage.runtime_directory() / f"stderr-{launch_id}.log"


async def _gather(launch: Launch, snapshot: Snapshot) -> Facts:
    facts = await in_thread(
        partial(gather_facts, snapshot.state, launch.root.pid, launch.code_environment())
    )
    facts = replace(facts, witnessed=True, holder_id=launch.id, wddm=snapshot.wddm)
    return _with_choice_of_gpus(facts, launch)


def _with_choice_of_gpus(facts: Facts, launch: Launch) -> Facts:
    """Return the facts with the agent's latest word on which GPUs the kernel sees, and why."""
    ignored = launch.ignored_variable(facts.state.gpus)
    return replace(
        facts,
        environment=launch.code_environment() if ignored is None else launch.cuda_environment(),
        allowed_gpus=launch.gpus_to_suggest(facts.state.gpus),
        code_chose_gpus=launch.overrides_choice,
        ignored_variable=ignored,
        chose_cpu=launch.chose_cpu,
    )
