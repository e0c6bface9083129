"""The sums: on each GPU, holders + unattributed = used. Nothing here touches the machine."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..driver.readings import Reading
from ..model import Gpu, Holder, Job, Usage
from ..units import NOTICEABLE_BYTES
from .owners import Owner
from .processes import Process

NO_SIZES_NOTE = (
    "The driver does not say how much each process has here. The rest is CUDA's own "
    "share of each holder, and programs that cannot be seen from here."
)


@dataclass
class Account:
    """What one holder has, while a reading is added up."""

    owner: Owner
    #: By GPU and process, ``None`` where the driver has no figure.
    entries: dict[str, dict[Process, int | None]] = field(default_factory=dict)
    #: The frameworks' own figures by GPU, ``None`` where they have none either.
    estimates: Mapping[str, int | None] = field(default_factory=dict)
    #: Managed memory by GPU, which the driver counts as used but lists under no process.
    managed: dict[str, int] = field(default_factory=dict)
    working: bool = False

    def processes(self) -> set[Process]:
        """Return its processes that are on a GPU."""
        return {process for entries in self.entries.values() for process in entries}

    def pids(self) -> tuple[int, ...]:
        """Return the PIDs of those."""
        return tuple(sorted({process.pid for process in self.processes()}))

    def usage(self) -> tuple[Usage, ...]:
        """Return what it has on each GPU, and how well that is known."""
        return tuple(self._usage_on(gpu) for gpu in {**self.entries, **self.estimates})

    def _usage_on(self, gpu: str) -> Usage:
        figures = self.entries.get(gpu, {}).values()
        known = sum(size for size in figures if size)
        if figures and None not in figures:
            managed = self.managed.get(gpu, 0)
            return Usage(gpu, known + managed, "lower_bound" if managed else "driver")
        if at_least := max(known, self.estimates.get(gpu) or 0):
            return Usage(gpu, at_least, "lower_bound")
        return Usage(gpu, None, "unknown")


def open_accounts(
    reading: Reading, processes: Mapping[int, Process], owners: Mapping[Process, Owner]
) -> dict[str, Account]:
    """Return an account for each holder, with each listed process booked once per GPU.

    ``processes`` resolves the listed ids.
    """
    accounts: dict[str, Account] = {}
    for device in reading.devices:
        gpu, working = device.gpu.uuid, device.working or ()
        for listed_id, size in device.processes.items():
            if (process := processes.get(listed_id)) is None:
                continue
            owner = owners[process]
            account = accounts.get(owner.id) or accounts.setdefault(owner.id, Account(owner))
            entries = account.entries.setdefault(gpu, {})
            # A process can be listed under its own id and under a thread's.
            if process not in entries or (size or 0) > (entries[process] or 0):
                entries[process] = size
            account.working |= listed_id in working or process.pid in working
    return accounts


def add_managed(
    reading: Reading, accounts: Mapping[str, Account], managed: Mapping[str, Mapping[str, int]]
) -> None:
    """Book the kernels' managed memory.

    It can be paged out, so no more is booked than is otherwise unattributed.
    """
    if not managed:
        return
    for device in reading.devices:
        gpu = device.gpu.uuid
        usage = (each for account in accounts.values() for each in account.usage())
        left = (device.gpu.used_bytes or 0) - sum(u.bytes or 0 for u in usage if u.gpu == gpu)
        for key in sorted(managed.keys() & accounts.keys()):
            if (size := min(managed[key].get(gpu, 0), left)) > 0:
                accounts[key].managed[gpu] = size
                left -= size


def jobs_of(
    processes: Iterable[Process], entries: Mapping[str, Mapping[Process, int | None]]
) -> tuple[Job, ...]:
    """Describe those processes as jobs, largest first."""
    jobs = [
        Job(
            process.pid,
            process.program.label,
            tuple(
                Usage(gpu, sizes[process], "unknown" if sizes[process] is None else "driver")
                for gpu, sizes in entries.items()
                if process in sizes
            ),
        )
        for process in processes
    ]
    return tuple(sorted(jobs, key=lambda job: (-(total_of(job.usage) or 0), job.pid)))


def total_of(usage: Sequence[Usage]) -> int | None:
    """Return the sum of the known sizes, or ``None`` if none is known."""
    known = [entry.bytes for entry in usage if entry.bytes is not None]
    return sum(known) if known else None


def balance(reading: Reading, holders: Iterable[Holder]) -> tuple[Gpu, ...]:
    """Return the GPUs, each with the memory that no holder accounts for."""
    held = {device.gpu.uuid: 0 for device in reading.devices}
    vague: set[str] = set()
    for holder in holders:
        for usage in holder.usage:
            held[usage.gpu] += usage.bytes or 0
            if usage.basis != "driver":
                vague.add(usage.gpu)
    gpus = []
    for device in reading.devices:
        gpu = device.gpu
        if gpu.used_bytes is not None:
            rest = gpu.used_bytes - held[gpu.uuid]
            note = _explain(reading, gpu, gpu.uuid in vague) if rest >= NOTICEABLE_BYTES else None
            gpu = replace(gpu, unattributed_bytes=max(rest, 0), overcounted=rest < 0, note=note)
        gpus.append(gpu)
    return tuple(gpus)


def _explain(reading: Reading, gpu: Gpu, vague: bool) -> str:
    if gpu.unified:
        return "This GPU shares the host's RAM, so the rest is what the system and programs use."
    if vague or reading.foreign_ids:
        return NO_SIZES_NOTE
    if reading.hides_neighbours:
        return "Probably other containers or the host: the driver hides their processes from here."
    return (
        "No process that can be seen from here accounts for it. It may be managed memory, "
        "a process that has just exited, or one that this system hides from you."
    )
