"""Parks and resumes this server's kernels, and resumes one by itself when a cell needs it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil

from ..actions.dispatcher import Dispatcher
from ..actions.measure import measure
from ..actions.request import ActionRequest, Order
from ..attribution.processes import Process
from ..attribution.survey import Snapshot
from ..concurrency import Tasks, in_thread
from ..diagnosis.host import host_memory
from ..driver import checkpoint
from ..kernels.kernel import Kernel
from ..kernels.launch import Event, Launch
from ..kernels.registry import KernelRegistry
from ..model import Finding, Holder, Outcome, RefusedError, State
from ..monitor.monitor import Monitor
from ..preferences import Preferences
from ..units import format_bytes
from .parked import ParkedKernel
from .proofs import Proofs
from .records import ParkRecord
from .restore import restore
from .safety import HOST_RESERVE_BYTES, resume_needs, why_unsafe

_OPEN_GATE_SECONDS = 5


class Parking:
    def __init__(
        self,
        registry: KernelRegistry,
        monitor: Monitor,
        dispatcher: Dispatcher,
        preferences: Preferences,
        tasks: Tasks,
        announce: Callable[[str], None],
    ) -> None:
        self.proofs = Proofs()
        self._registry = registry
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._preferences = preferences
        self._tasks = tasks
        self._announce = announce
        self._parked: dict[str, ParkedKernel] = {}
        self._has_read = False

    def waiting(self, holder_id: str) -> Finding | None:
        return self._parked[holder_id].waiting if holder_id in self._parked else None

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        if parked := self._parked.get(launch.id):
            parked.news.set()
            if event == "ended":
                self._parked.pop(launch.id).finish()

    def on_reading(self, snapshot: Snapshot) -> None:
        """Try the proof unasked only once, before the first cells want the memory that it takes."""
        if snapshot.state.status == "ok" and not self._has_read:
            self._has_read = True
            self._tasks.start(self.prove_if_allowed())

    async def prove_if_allowed(self) -> None:
        if self._preferences.in_force("allow_park"):
            snapshot = await self._monitor.recent(background=True)
            if self._monitor.is_linux:
                await self.proofs.prove(snapshot.state, self._monitor.reader_for_threads())
                self._monitor.changed()

    def amend(self, state: State) -> State:
        """Offer park and resume where they would be accepted, and say why not elsewhere."""
        if state.status != "ok" or not self._registry.kernels:
            return state
        allowed = self._preferences.in_force("allow_park")
        holders = (self._offer(state, h, allowed) if h.kernel else h for h in state.holders)
        return replace(state, holders=tuple(holders))

    async def park(self, order: Order) -> Outcome:
        launch = self._registry.launch_of(order.holder.id)
        if hazards := (await launch.work("park_hazards"))["hazards"]:
            raise RefusedError("unsafe", " ".join(hazards))
        await self.prove_if_allowed()
        await launch.work("release", caches_only=True)
        try:
            await launch.work("close_gate")
            record = await self._record(launch, order.holder)
        except BaseException:
            self._tasks.start(_open_gate(launch))
            raise

        self._dispatcher.report(launch.id, "Copying to host RAM")
        result = await in_thread(partial(checkpoint.park, record.pid, record.started))
        if result.state == "running" or launch.ended:
            record.delete()
            await _open_gate(launch)
        else:
            self._keep(launch, record, result)
        if result.state != "parked":
            raise RefusedError("failed", f"{order.holder.label} was not parked. {result.message}")
        gpus = [gpu for gpu in order.before.state.gpus if order.holder.is_on(gpu.uuid)]
        untested = (
            "" if self.proofs.covers(order.before.state, gpus) else ", which is untested here"
        )
        return await measure(order, f"Parked {order.holder.label}{untested}.", vacates=True)

    async def resume(self, order: Order) -> Outcome:
        launch, parked = self._registry.launch_of(order.holder.id), self._parked[order.holder.id]
        read_fresh = self._monitor.reader_for_threads()
        result = await in_thread(partial(restore, parked.record, read_fresh))
        parked.result = result
        if result.state != "running":
            reason = "no_room" if result.state == "parked" else "failed"
            raise RefusedError(reason, f"{order.holder.label} was not resumed. {result.message}")
        self._parked.pop(launch.id, None)
        parked.finish()
        await _open_gate(launch)
        await order.read()
        return Outcome(0, f"Resumed {order.holder.label}.")

    async def _record(self, launch: Launch, earlier: Holder) -> ParkRecord:
        """With the gate closed nothing changes any more, so this is the check that counts."""
        snapshot = await self._monitor.fresh()
        state, holder = snapshot.state, snapshot.state.holder(launch.id)
        if holder is None or state.status != "ok":
            raise RefusedError("stale", "The driver no longer says what this kernel holds.")
        if holder.idle_since != earlier.idle_since:
            raise RefusedError("busy", f"{holder.label} has been used meanwhile.")
        if refusal := self._refusal(state, holder):
            raise RefusedError("unsafe", refusal)
        if (needs := resume_needs(state, holder)) is None:
            raise RefusedError(
                "unsafe", "It fills the GPU so fully that it could never resume safely."
            )
        available = (await in_thread(host_memory)).available_bytes
        if available < (holder.bytes or 0) + HOST_RESERVE_BYTES:
            sizes = (
                f"{format_bytes(holder.bytes)} of RAM, and {format_bytes(available)} is available"
            )
            raise RefusedError("no_host_memory", f"Parking needs over {sizes}.")
        (process,) = snapshot.sizes(launch.id)
        if not _is_the_kernel(process, launch):
            raise RefusedError("unsafe", "A child process holds the memory, not the kernel itself.")
        server = psutil.Process()
        record = ParkRecord(
            launch.id,
            holder.label,
            process.pid,
            process.started,
            {need.gpu: need.bytes or 0 for need in needs},
            self._registry.kernels[holder.kernel_id or ""].manager.connection_file,
            server.pid,
            server.create_time(),
        )
        record.save()
        return record

    def _refusal(self, state: State, holder: Holder) -> str | None:
        gpus = (gpu for gpu in state.gpus if holder.is_on(gpu.uuid))
        unsafe = why_unsafe(state, holder, linux=self._monitor.is_linux)
        return unsafe or self.proofs.failure(state, gpus)

    def _offer(self, state: State, holder: Holder, allowed: bool) -> Holder:
        assert holder.kernel
        if parked := self._parked.get(holder.id):
            if obstacle := parked.obstacle(state):
                return replace(holder, note=obstacle.summary)
            return replace(holder, actions=("resume", *holder.actions))
        refusal = self._refusal(state, holder)
        if not refusal and holder.memory is None:
            refusal = "Parking needs a Python kernel on this machine."
        if refusal:
            return replace(holder, kernel=replace(holder.kernel, park_refusal=refusal))
        if allowed and holder.state == "idle" and "release" in holder.actions:
            return replace(holder, actions=(*holder.actions, "park"))
        return holder

    def _keep(self, launch: Launch, record: ParkRecord, result: checkpoint.Result) -> None:
        async def read() -> State:
            return (await self._monitor.recent()).state

        announce = partial(self._announce, launch.root.name or "")
        resume = partial(self._dispatcher.act, launch.id, "resume", ActionRequest("a cell", "cell"))
        parked = self._parked[launch.id] = ParkedKernel(launch, record, result, announce)
        self._tasks.start(parked.watch(read, resume))


async def _open_gate(launch: Launch) -> None:
    # The request stays queued for a kernel that is slow to answer.
    with suppress(RefusedError):
        await launch.work("open_gate", within=_OPEN_GATE_SECONDS)


def _is_the_kernel(process: Process, launch: Launch) -> bool:
    """Only the kernel's own process has the gate. A launcher script may come before it."""
    kernels = [ancestor for ancestor in process.lineage() if ancestor.program.role == "kernel"]
    return process.pid == launch.root.pid or kernels == [process]
