"""The scripts that take turns through this guard. ``agent/injection.c`` is their side."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from ...attribution.processes import Process
from ...attribution.scripts import ScriptIdentity, identify_script
from ...attribution.snapshot import Snapshot
from ...concurrency import Signal, Tasks, in_thread
from ...identity import process_clock
from ...kernels.cells import BETWEEN_CELLS_SECONDS
from ...kernels.launch import Launch
from ...kernels.registry import KernelRegistry
from ...model import GoneError
from ..client import Client, Pending
from ..core.messages import Holding, Queued, Reading
from ..wording import as_text
from .script_notices import ScriptNotices

#: A script that has done nothing for this long may be a server, so nobody waits for it any more.
_IDLE_SECONDS = 60
_STAYS = "A script never gives way."


class Script:
    """A job that is not a cell: a program, with its ranks and its workers."""

    def __init__(self, identity: ScriptIdentity, started_in: Launch | None) -> None:
        self.label = as_text(identity.label)
        self.pids: set[int] = set()
        #: How many of its threads wait for room.
        self.blocked_threads = 0
        #: Until then its allocations fail as usual.
        self.gives_up_until = 0.0
        #: When it last asked for memory, or was answered, in seconds since the epoch.
        self.active_at = time.time()
        self.notices = ScriptNotices()
        self._id, self._started_in = identity.id, started_in
        self._is_command = identity.is_command
        self._began_at = time.monotonic() - (process_clock() - identity.head.started)

    @property
    def part_of(self) -> Launch | None:
        """The kernel whose cell has started it, for as long as that job runs.

        That cell may be waiting for the script, so the script must never wait for that cell. A
        command stays a job of its own, since its room is reserved under its own id.
        """
        if not (self.blocked_threads or self._cell_still_runs):
            self._started_in = None
        return None if self._is_command else self._started_in

    def waits_only_for_its_cell(self, queued: Queued) -> bool:
        """Return whether the only work in its way is the cell that has started it."""
        if not (self._started_in and self._cell_still_runs and queued.reason == "busy"):
            return False
        at_work = [holding.id for holding in queued.holders if holding.state != "idle"]
        return at_work == [self._started_in.id]

    @property
    def _cell_still_runs(self) -> bool:
        launch = self._started_in
        if launch is None or launch.ended or not launch.cells.running:
            return False
        return launch.cells.job_began_at() < self._began_at + BETWEEN_CELLS_SECONDS

    @property
    def id(self) -> str:
        """The id of its holder, as the scheduler knows it."""
        return launch.id if (launch := self.part_of) else self._id

    def job_began_at(self) -> float:
        """Return when its job began, on the monotonic clock."""
        return launch.cells.job_began_at() if (launch := self.part_of) else self._began_at


#: Whoever asks for room in the middle of the user's code.
Asker = Launch | Script


class Scripts:
    """Knows the script of each process that the driver has loaded our library into."""

    def __init__(self, client: Client, registry: KernelRegistry, tasks: Tasks) -> None:
        self.ended: Signal[[Script]] = Signal(tasks.log)
        #: By id, those that have asked for memory. Only to load CUDA makes no script.
        self.running: dict[str, Script] = {}
        #: By PID, with ``None`` until its first question.
        self.processes: dict[int, Asker | None] = {}
        self._client, self._registry = client, registry
        client.replied.connect(self._on_reply)

    @contextmanager
    def following(self, pid: int) -> Iterator[None]:
        """Follow a process for the length of the block, which is its life."""
        self.processes[pid] = None
        try:
            yield
        finally:
            self.processes.pop(pid, None)
            for key, script in list(self.running.items()):
                script.pids.discard(pid)
                if not script.pids:
                    self.ended(self.running.pop(key))

    async def asker_for(self, pid: int) -> Asker:
        """Return the script or the kernel of a process, or raise ``GoneError``."""
        if asker := self.processes.get(pid):
            if isinstance(asker, Script):
                asker.active_at = time.time()
            return asker
        on_gpu = {other for script in self.running.values() for other in script.pids}
        identity = await in_thread(partial(identify_script, pid, on_gpu))
        if identity is None or pid not in self.processes:
            raise GoneError("That process has ended.")
        launch = self._launch_above(identity.head)
        if launch and _is_kernel_itself(identity.head, launch):
            self.processes[pid] = launch
            return launch
        script = self.running.setdefault(identity.id, Script(identity, launch))
        self.processes[pid] = script
        script.pids.add(pid)
        return script

    def set_apart(self, reading: Reading, snapshot: Snapshot) -> Reading:
        """Return a reading in which each script is a holder of its own.

        Otherwise two in one terminal would not wait for each other.
        """
        scripts = (script for script in self.running.values() if not script.part_of)
        if not (script_of := {pid: script for script in scripts for pid in script.pids}):
            return reading
        holdings: list[Holding] = []
        parts: dict[Script, list[Holding]] = defaultdict(list)
        for holding in reading.holdings:
            account = snapshot.accounts.get(holding.id)
            entries = account.entries.get(reading.uuid, {}) if account else {}
            sizes = {process.pid: size for process, size in entries.items()}
            for pid in sizes.keys() & script_of.keys():
                size, hidden = sizes[pid] or 0, 0 if sizes[pid] else holding.hidden
                parts[script_of[pid]].append(
                    replace(holding, bytes=size, pids=(pid,), hidden=hidden)
                )
                others = tuple(other for other in holding.pids if other != pid)
                holding = replace(holding, bytes=max(holding.bytes - size, 0), pids=others)
            has_only_scripts = sizes and sizes.keys() <= script_of.keys() and not holding.bytes
            if not has_only_scripts:
                holdings.append(holding)
        holdings += (_holding_of(script, its_parts) for script, its_parts in parts.items())
        return replace(reading, holdings=tuple(holdings))

    def _launch_above(self, process: Process) -> Launch | None:
        lineage = {(elder.pid, elder.started) for elder in process.lineage()}
        launches = (launch for _, launch in self._registry.launches())
        return next((one for one in launches if (one.root.pid, one.root.started) in lineage), None)

    def _on_reply(self, pending: Pending) -> None:
        request = pending.request
        for script in self.running.values():
            is_its_own = script.id == request.holder and script.label == request.label
            if not (is_its_own and script.blocked_threads):
                continue
            script.active_at = time.time()
            if isinstance(pending.reply, Queued) and script.waits_only_for_its_cell(pending.reply):
                pending.cancel()
            else:
                script.notices.hear(pending, self._client.status, in_cell=bool(script.part_of))


def _is_kernel_itself(process: Process, launch: Launch) -> bool:
    """Return whether a process under a launch is its kernel. A wrapper may come before that."""
    is_papermills = bool(process.parent and process.parent.program.notebook)
    return process.pid == launch.root.pid or (
        process.program.role == "kernel" and not is_papermills
    )


def _holding_of(script: Script, parts: list[Holding]) -> Holding:
    """Return a script's holding. Each part is a process's, with the state of its usual holder.

    It is busy also while it pauses, as a running cell is.
    """
    last_used = max(script.active_at, *(part.last_used for part in parts))
    has_rested = time.time() - last_used > _IDLE_SECONDS and not script.blocked_threads
    is_idle = has_rested and all(part.state == "idle" for part in parts)
    activity = "is idle" if is_idle else "is running"
    return Holding(
        script.id,
        sum(part.bytes for part in parts),
        "idle" if is_idle else "busy",
        script.label,
        tuple(sorted(pid for part in parts for pid in part.pids)),
        hidden=max(part.hidden for part in parts),
        doing="is waiting too" if script.blocked_threads else activity,
        why_kept=_STAYS if is_idle else "",
        is_own=True,
    )
