"""Parking by the driver's checkpoint. A restore that runs out of memory loses the kernel."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from ...attribution.processes import Process
from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks, in_thread
from ...driver import checkpoint
from ...identity import start_of
from ...kernels.kernel import Kernel
from ...kernels.launch import Launch
from ...kernels.monitor.monitor import Monitor
from ...kernels.park_state import ParkState
from ...model import RefusedError, State
from ...preferences import Preferences
from ...units import MIB
from ..request import ActionContext
from .host_ram import HostRam
from .offer import park_refusal
from .records import ParkRecord, all_records
from .safety import has_room, is_steady, resume_needs
from .self_tests import DriverSelfTests

_BETWEEN_READINGS_SECONDS = 0.3
#: The test process needs only a context. An automatic test leaves a working job more than that.
_SELF_TEST_BYTES, _AUTOMATIC_SELF_TEST_BYTES = 768 * MIB, 2048 * MIB

#: Reserves room by GPU UUID if it is free now, and says whether it was.
Reserve = Callable[[dict[str, int]], AbstractAsyncContextManager[bool]]


class ByDriver:
    """The ``ParkMethod`` that has the driver move a whole process off the GPU."""

    def __init__(
        self,
        self_tests: DriverSelfTests,
        host_ram: HostRam,
        monitor: Monitor,
        reserve: Reserve,
        preferences: Preferences,
        tasks: Tasks,
    ) -> None:
        self._self_tests = self_tests
        self._host_ram = host_ram
        self._monitor = monitor
        self._reserve = reserve
        self._preferences = preferences
        self._tasks = tasks
        self._records: dict[str, ParkRecord] = {}
        self._has_read = False
        monitor.readings.connect(self._on_reading)

    async def run_self_test(self, room: int = _AUTOMATIC_SELF_TEST_BYTES) -> None:
        """Park and resume a disposable process, on each untested model of GPU that has room."""
        if not self._preferences.in_force("allow_park"):
            return
        async with self._self_tests.testing:
            snapshot = await self._monitor.fresh(background=True)
            read = self._monitor.reader_for_threads()
            for gpu in self._self_tests.to_test(snapshot.state) if snapshot.is_linux else ():
                needs = {gpu.uuid: room}
                async with self._reserve(needs) as may_go:
                    if may_go:
                        still = partial(lambda needs: has_room(read(), needs, None), needs)
                        result = await in_thread(partial(checkpoint.self_test, gpu.uuid, still))
                        await self._self_tests.remember(snapshot.state, gpu, result)

    async def prepare(self, launch: Launch, context: ActionContext) -> None:
        """Refuse what the driver cannot park, empty the caches, and self-test if need be."""
        if hazards := (await launch.agent.work("park_hazards"))["hazards"]:
            raise RefusedError("unsafe", " ".join(hazards))
        await launch.agent.work("release", caches_only=True)
        if not self._is_tested(context):
            await self.run_self_test(_SELF_TEST_BYTES)

    async def park(
        self, kernel: Kernel, launch: Launch, context: ActionContext, report: Callable[[str], None]
    ) -> ParkState:
        """Save what a resume needs, and then have the driver copy the process to host RAM."""
        snapshot = await self._monitor.fresh(confirm=True)
        process, needs = self._check(snapshot, launch, context)
        connection_file = kernel.listing.connection_file
        record = await in_thread(
            partial(ParkRecord.of, launch.id, kernel.label, process.pid, needs, connection_file)
        )
        async with self._host_ram.reserved(
            sum(size or 0 for size in snapshot.sizes(launch.id).values())
        ):
            await in_thread(record.save)
            self._records[launch.id] = record
            report("Copying to host RAM")
            result = await in_thread(partial(checkpoint.park, process.pid, process.started))
        if result.state in ("running", "untouched"):
            return ParkState("running", trouble=result.message)
        return _off_gpu_state(result, record, failed=result.state != "parked")

    async def resume(self, launch: Launch) -> ParkState:
        """Have the driver copy the process back to its GPUs."""
        record = self._records[launch.id]
        return await in_thread(partial(restore, record, self._monitor.reader_for_threads()))

    async def forget(self, launch: Launch) -> None:
        """Delete the record of a kernel that has resumed or ended."""
        if record := self._records.pop(launch.id, None):
            await in_thread(record.delete)

    async def inherit(self, holder_id: str) -> ParkState | None:
        """Take over the record of a kernel that another guard parked, and return its state."""

        def take() -> ParkRecord | None:
            for old in (stored for stored in all_records() if stored.holder_id == holder_id):
                new = ParkRecord.of(
                    holder_id, old.label, old.pid, old.needed_bytes, old.connection_file
                )
                new.save()
                return new
            return None

        if (record := await in_thread(take)) is None:
            return None
        self._records[holder_id] = record
        return ParkState("parked", "driver", record.needed_bytes)

    def caveat(self, context: ActionContext) -> str:
        """Return a warning if the self-test has not run on the kernel's GPUs."""
        return "" if self._is_tested(context) else ", which is untested here"

    def _is_tested(self, context: ActionContext) -> bool:
        state = context.before.state
        return self._self_tests.covers(
            state, (g for g in state.gpus if context.holder.is_on(g.uuid))
        )

    def _on_reading(self, snapshot: Snapshot) -> None:
        """Run the self-test once at the start, before cells want the memory that it takes."""
        if snapshot.state.status == "ok" and not self._has_read:
            self._has_read = True
            self._tasks.start(self._begin())

    async def _begin(self) -> None:
        await self.run_self_test()
        await in_thread(all_records)  # Which deletes those that a killed server left behind.

    def _check(
        self, snapshot: Snapshot, launch: Launch, context: ActionContext
    ) -> tuple[Process, dict[str, int]]:
        """Return the process to park and the bytes that its resume needs, or else refuse.

        With the gate closed nothing changes any more, so this is the check that counts.
        """
        state, holder = snapshot.state, snapshot.state.holder(launch.id)
        if holder is None or state.status != "ok":
            raise RefusedError("stale", "The driver no longer says what this kernel holds.")
        has_new_cell = launch.cells.held and not context.found_a_cell_waiting
        if holder.idle_since != context.holder.idle_since or has_new_cell:
            raise RefusedError("busy", f"{holder.label} has been used meanwhile.")
        if refusal := park_refusal(snapshot, holder, self._self_tests):
            raise RefusedError("unsafe", refusal)
        if (needs := resume_needs(state, holder)) is None:
            raise RefusedError(
                "unsafe", "It fills the GPU so fully that it could never resume safely."
            )
        (process,) = snapshot.sizes(launch.id)
        # Only the kernel's own process has the gate. A launcher script may come before it.
        kernels = [ancestor for ancestor in process.lineage() if ancestor.program.role == "kernel"]
        if process.pid != launch.root.pid and kernels != [process]:
            raise RefusedError("unsafe", "A child process holds the memory, not the kernel itself.")
        return process, needs


def restore(record: ParkRecord, read_fresh: Callable[[], State]) -> ParkState:
    """Resume a parked process, and return the state that it reached.

    It blocks, and the caller must have reserved the room.
    """
    lacks_room = False

    def still_has_room() -> bool:
        """Read the GPU twice, since a reservation binds only the processes that ask for room."""
        nonlocal lacks_room
        earlier = read_fresh()
        time.sleep(_BETWEEN_READINGS_SECONDS)
        later, needs = read_fresh(), record.needed_bytes
        roomy = all(has_room(state, needs, record.holder_id) for state in (earlier, later))
        lacks_room = not (roomy and is_steady(earlier, later, needs))
        return not lacks_room

    started = start_of(record.pid) if record.is_alive() else None
    result = checkpoint.resume(record.pid, started or 0, still_has_room)
    if result.state == "running":
        return ParkState("running")
    return _off_gpu_state(result, record, failed=not lacks_room)


def _off_gpu_state(result: checkpoint.Result, record: ParkRecord, *, failed: bool) -> ParkState:
    if result.state == "lost":
        lost = f"Its GPU state is lost, and only a restart helps. {result.message}"
        return ParkState("lost", "driver", trouble=lost)
    return ParkState("parked", "driver", record.needed_bytes, result.message if failed else None)
