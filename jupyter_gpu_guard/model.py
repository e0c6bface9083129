"""The values that everything else shows or decides from.

Sizes are bytes, and ``None`` when unknown. Field names are those of the REST API, and
``server/openapi.yaml`` describes each one.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

#: About the most that a holder has on a GPU beside what its frameworks count.
CONTEXT_BYTES = 512 * 2**20

Kind = Literal["kernel", "terminal", "leftover", "process", "desktop", "other_user"]
Activity = Literal["busy", "idle", "parked", "lost", "unknown"]
Basis = Literal["driver", "lower_bound", "unknown"]
Action = Literal["release", "drop", "park", "resume", "restart", "shutdown", "end", "ask"]
Reach = Literal["agent", "signal", "hub", "outside"]
ParkMethodName = Literal["tensors", "driver"]
PartKind = Literal[
    "variables", "graphs", "history", "cache", "kept_cache", "other", "children", "context"
]
RemedyKind = Action | Literal["use_gpu", "grow_on_demand", "wait", "command", "advice"]


@dataclass(frozen=True)
class Remedy:
    """Something that would help: an action to click, a command to copy, or advice."""

    kind: RemedyKind
    label: str
    holder: str | None = None
    gpu: str | None = None
    names: tuple[str, ...] = ()
    history: bool = False
    needed_bytes: int | None = None
    command: str | None = None
    pids: tuple[int, ...] = ()
    method: ParkMethodName | None = None
    #: What has to be done too, and first, for it to be enough.
    also: tuple[Remedy, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """A cause that the evidence allows, and how to check for it."""

    cause: str
    check: str


@dataclass(frozen=True)
class Shortage:
    """The room whose lack a finding is about."""

    gpu: str
    #: What the kernel needs there in all, with what it has.
    needed_bytes: int
    #: The part of the summary that names nobody.
    opening: str
    over: bool = False


@dataclass(frozen=True)
class Finding:
    """A cause in one plain sentence, with its evidence and its remedies, gentlest first."""

    cause: str
    summary: str
    holders: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    observed_at: datetime | None = None
    shortage: Shortage | None = None


def gist(finding: Finding | None) -> object:
    """What must change in a finding for it to be news. Its wording changes with the clock."""
    return finding and (finding.cause, finding.holders, finding.remedies, finding.shortage)


@dataclass(frozen=True)
class Gpu:
    """A card, or one MIG slice of a card."""

    uuid: str
    index: int
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    unattributed_bytes: int | None = None
    utilization_percent: int | None = None
    problem: Finding | None = None
    note: str | None = None
    overcounted: bool = False
    unified: bool = False
    exclusive: bool = False
    mig: bool = False
    #: A slice's older name: MIG-GPU-<its card's UUID>/<GPU instance>/<compute instance>.
    mig_path: str | None = None
    #: From driver 570, CUDA lists a slice of each GPU instance, and whole cards beside them.
    mig_listed: bool = False
    mps: bool = False
    asleep: bool = False
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    cuda_rank: int | None = None
    #: The ids of the holders that probably have most of the unattributed memory.
    suspects: tuple[str, ...] = ()


@dataclass(frozen=True)
class Usage:
    """What one holder has on one GPU, and whose figure that is."""

    gpu: str
    bytes: int | None
    basis: Basis = "driver"


@dataclass(frozen=True)
class GpuMemory:
    """The part of a kernel's ``FrameworkMemory`` that is on one GPU."""

    gpu: str
    cache_bytes: int | None
    live_bytes: int
    releasable_bytes: int | None
    #: About what parking by tensors would free.
    movable_bytes: int = 0
    #: A framework uses this GPU, and none has a pool there whose size it does not report.
    is_complete: bool = True


@dataclass(frozen=True)
class FrameworkMemory:
    """A kernel's memory as the frameworks inside it see it."""

    frameworks: tuple[str, ...] = ()
    cache_bytes: int | None = None
    live_bytes: int | None = None
    releasable_bytes: int | None = None
    preallocated: bool = False
    managed: bool = False
    movable_bytes: int = 0
    by_gpu: tuple[GpuMemory, ...] = ()

    def releasable_on(self, gpu: str) -> int | None:
        if not self.by_gpu:
            return self.releasable_bytes
        return next((one.releasable_bytes for one in self.by_gpu if one.gpu == gpu), 0)

    def movable_on(self, gpu: str) -> int:
        return sum(one.movable_bytes for one in self.by_gpu if one.gpu == gpu)

    def cache_on(self, gpu: str) -> int:
        return sum(one.cache_bytes or 0 for one in self.by_gpu if one.gpu == gpu)


@dataclass(frozen=True)
class Part:
    """Some of a kernel's memory on one GPU. Its parts add up to its usage there."""

    gpu: str
    kind: PartKind
    bytes: int
    #: What holds a part of the kind ``other``.
    reference: Literal["module", "frozen", "unreached", "unsearched"] | None = None
    detail: str | None = None


@dataclass(frozen=True)
class Variable:
    """A name in a kernel that keeps GPU memory alive."""

    name: str
    type: str
    bytes: int
    shared_with: tuple[str, ...] = ()
    graph_bytes: int = 0
    kept_by: str | None = None
    role: Literal["weights", "optimizer"] | None = None

    @classmethod
    def from_report(cls, fields: dict[str, Any]) -> Variable:
        """As the agent reports it."""
        return replace(cls(**fields), shared_with=tuple(fields["shared_with"]))


@dataclass(frozen=True)
class Job:
    """A process that was started in a kernel or a terminal, named after its script."""

    pid: int
    name: str
    usage: tuple[Usage, ...]

    def bytes_on(self, gpu: str) -> int:
        return _bytes_on(gpu, self.usage)

    def is_on(self, gpu: str) -> bool:
        return any(usage.gpu == gpu for usage in self.usage)


def _bytes_on(gpu: str, usage: tuple[Usage, ...]) -> int:
    return sum(each.bytes or 0 for each in usage if each.gpu == gpu)


@dataclass(frozen=True)
class KernelTraits:
    """What only a guarded kernel has."""

    paths: tuple[str, ...] = ()
    is_console: bool = False
    connections: int = 0
    running_cell: bool = False
    grow_on_demand: bool = False
    pinned: bool = False
    remote: bool = False
    resume_needs: tuple[Usage, ...] = ()
    #: These four are about the driver's parking.
    park_refusal: str | None = None
    may_park: bool = False
    #: The driver could park it, and only the user's consent is missing.
    needs_park_consent: bool = False
    #: Its owner lets the driver park it without being asked each time.
    park_consent: bool = False
    tensors_refusal: str | None = None
    #: Its threads, timers, tasks and callbacks that could use parked tensors, named for a person.
    background_work: tuple[str, ...] = ()
    #: Those that would work, gentlest first.
    park_methods: tuple[ParkMethodName, ...] = ()
    parked_by: ParkMethodName | None = None
    #: What is still on the GPU while it is parked.
    stays: str | None = None
    resume_refusal: str | None = None
    #: It listens on a port of its own, as an app or an API does.
    serving: bool = False
    cell_waits: bool = False
    #: It is an outside kernel that another of the user's guards has.
    guarded_elsewhere: bool = False


@dataclass(frozen=True)
class Holder:
    """Something that holds GPU memory, with its child processes."""

    id: str
    kind: Kind
    label: str
    kernel_id: str | None = None
    state: Activity = "unknown"
    idle_since: datetime | None = None
    bytes: int | None = None
    pids: tuple[int, ...] = ()
    usage: tuple[Usage, ...] = ()
    actions: tuple[Action, ...] = ()
    peak_bytes: int | None = None
    origin: str | None = None
    terminal: str | None = None
    user: str | None = None
    note: str | None = None
    progress: str | None = None
    memory: FrameworkMemory | None = None
    kernel: KernelTraits | None = None
    #: Those of a kernel's or a terminal's jobs that hold GPU memory, largest first.
    jobs: tuple[Job, ...] = ()
    #: How it can be acted on.
    reach: tuple[Reach, ...] = ()
    under_way: Action | None = None

    def bytes_on(self, gpu: str) -> int:
        """The known part of what this holder has on one GPU."""
        return _bytes_on(gpu, self.usage)

    def is_on(self, gpu: str) -> bool:
        return any(usage.gpu == gpu for usage in self.usage)

    def is_unsized_on(self, gpu: str) -> bool:
        """Return whether it is on a GPU, and the driver does not say how much it has there."""
        return any(usage.gpu == gpu and usage.basis != "driver" for usage in self.usage)

    def likely_bytes_on(self, gpu: Gpu) -> int:
        """Return a guess to rank it by, never to show: suspects share what is unattributed."""
        if self.id not in gpu.suspects:
            return self.bytes_on(gpu.uuid)
        return self.bytes_on(gpu.uuid) + (gpu.unattributed_bytes or 0) // len(gpu.suspects)


@dataclass(frozen=True)
class Waiter:
    """A need that waits for room."""

    label: str
    kernel_id: str | None
    needed_bytes: int
    gpu: str | None = None
    #: What must come free for it and for those before it.
    shortfall_bytes: int = 0
    #: In its GPU's line, from 1. ``None`` while that much cannot come free.
    place: int | None = None
    holders: tuple[str, ...] = ()
    summary: str = ""


@dataclass(frozen=True)
class Reservation:
    """Room that was granted to a need, and is not yet in use."""

    label: str
    gpu: str
    bytes: int
    holder_id: str | None = None


@dataclass(frozen=True)
class State:
    """Every GPU and every holder at one moment. Holders come biggest first."""

    status: Literal["ok", "stale", "unavailable"]
    stale_since: datetime | None = None
    problem: Finding | None = None
    gpus: tuple[Gpu, ...] = ()
    holders: tuple[Holder, ...] = ()
    driver_version: str | None = None
    cuda_version: str | None = None
    budget_bytes: int | None = None
    waiting: tuple[Waiter, ...] = ()
    reserved: tuple[Reservation, ...] = ()

    @property
    def driver_major(self) -> int | None:
        digits = re.match(r"\d+", self.driver_version or "")
        return int(digits[0]) if digits else None

    def gpu(self, uuid: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)

    def holder(self, holder_id: str) -> Holder | None:
        return next((holder for holder in self.holders if holder.id == holder_id), None)

    def rivals_on(self, gpu: Gpu, holder_id: str | None) -> list[Holder]:
        """The other holders on a GPU, biggest first."""
        rivals = (h for h in self.holders if h.id != holder_id and h.is_on(gpu.uuid))
        return sorted(rivals, key=lambda holder: -holder.likely_bytes_on(gpu))

    def room_on(self, gpu: Gpu, holder_id: str | None) -> int:
        """What is free there, and not reserved for another than this holder."""
        others = (r for r in self.reserved if holder_id is None or r.holder_id != holder_id)
        return (gpu.free_bytes or 0) - sum(r.bytes for r in others if r.gpu == gpu.uuid)


@dataclass(frozen=True)
class ProcessShare:
    pid: int
    name: str
    bytes: int | None


@dataclass(frozen=True)
class HolderDetails:
    """What a closer look at a holder finds."""

    processes: tuple[ProcessShare, ...] = ()
    variables: tuple[Variable, ...] = ()
    variables_note: str | None = None
    history_bytes: int | None = None
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """What an action did. ``freed_bytes`` is measured by the driver."""

    freed_bytes: int | None
    message: str


@dataclass(frozen=True)
class Cost:
    """What an action would do. ``freed_bytes`` is an estimate."""

    freed_bytes: int | None
    message: str
    question: str
    consequences: tuple[str, ...]
    confirmation: str
    working: bool = False
    variables: tuple[Variable, ...] = ()
    names: tuple[str, ...] = ()
    history: bool = False
    jobs: tuple[Job, ...] = ()
    #: A drop of these names together with all that shares their memory.
    wider: Cost | None = None


class RefusedError(Exception):
    """A request that changed nothing, with a reason for scripts and a sentence for people."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message


class BadRequestError(Exception):
    """A request that is malformed, whatever the state of the machine."""


class GoneError(Exception):
    """The holder or kernel that a request names does not exist, or no longer does."""
