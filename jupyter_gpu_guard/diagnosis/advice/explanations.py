"""Keeps each kernel's explained failures, and updates their remedies as the machine changes."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from weakref import WeakKeyDictionary

from ...attribution.snapshot import Snapshot
from ...driver.host_memory import HostMemory
from ...kernels.kernel import Kernel
from ...kernels.launch import Event, Launch
from ...kernels.monitor.monitor import Monitor
from ...kernels.registry import KernelRegistry
from ...model import CellFinding, Finding, State, gist
from ...units import NOTICEABLE_BYTES
from ..present import as_of_now, within_host_ram
from ..remedies import ranked

_MOST_KEPT = 10


@dataclass(frozen=True)
class Cell:
    """One run of a cell, by which a page finds that cell again."""

    source: str
    execution_count: int | None


@dataclass
class Explanation:
    """One explained failure."""

    #: As it was at the failure.
    finding: Finding
    cell: Cell | None = None
    crashed: bool = False
    #: Nothing failed, but a framework that was imported will run on the CPU.
    on_cpu: bool = False
    dismissed: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    #: The machine's RAM when it was judged, or at the last reading since.
    host: HostMemory | None = None
    #: The kernel's live memory when it was judged.
    live_bytes: int = 0
    #: The ``gist`` of it that the pages were last told of.
    announced: object = None


class Explanations:
    """The explanations of all kernels. One goes when its cell runs again or its kernel ends."""

    def __init__(
        self,
        registry: KernelRegistry,
        monitor: Monitor,
        announce: Callable[[str], None],
        added: Callable[[Kernel, Finding], None],
    ) -> None:
        self._added = added
        self._announce = announce
        self._by_kernel: WeakKeyDictionary[Kernel, list[Explanation]] = WeakKeyDictionary()
        #: The API's ``diagnosis``. It may have no cell, as after a crash, and outlasts a rerun.
        self.latest: WeakKeyDictionary[Kernel, Explanation] = WeakKeyDictionary()
        self._state = State("unavailable")
        registry.events.connect(self.on_event)
        monitor.readings.connect(self.on_reading)

    def add(self, kernel: Kernel, explanation: Explanation) -> None:
        """Keep a new explanation, in place of an earlier one for the same run of a cell."""
        launch, cell = kernel.launch, explanation.cell
        explanation.live_bytes = launch.agent.live_bytes if launch else 0
        self.latest[kernel] = explanation
        if cell and launch and not _has_run_again(cell, launch):
            others = [other for other in self._of_cells(kernel) if other.cell != cell]
            self._by_kernel[kernel] = [*others, explanation][-_MOST_KEPT:]
            self._added(kernel, explanation.finding)
        self._announce(kernel.id)

    def note_host(self, host: HostMemory) -> None:
        """Take in a reading of the machine's RAM, on which the remedies that park depend."""
        for kernel, latest in list(self.latest.items()):
            for explanation in (latest, *self._of_cells(kernel)):
                explanation.host = host

    def dismiss(self, kernel: Kernel, explanation_id: str) -> None:
        """Remove an explanation from under its cell."""
        self._keep(kernel, lambda explanation: explanation.id != explanation_id)

    def under_cells(self, kernel: Kernel, state: State) -> tuple[CellFinding, ...]:
        """Return the explanations that stand under a kernel's cells, as the API shows them."""
        return tuple(
            CellFinding(
                shown.id, cell.source, cell.execution_count, self.current(kernel, shown, state)
            )
            for shown in self._of_cells(kernel)
            if (cell := shown.cell)
        )

    def current(self, kernel: Kernel, explanation: Explanation, state: State) -> Finding:
        """Return an explanation's finding, with the remedies that apply in this state."""
        launch, finding = kernel.launch, explanation.finding
        remedies, shortage = finding.remedies, finding.shortage
        if explanation.crashed:  # What was to be chosen for the dead launch is for this one.
            own = ("use_gpu", "grow_on_demand")
            remedies = tuple(
                replace(r, holder=kernel.holder_id, restarts=False) if r.kind in own else r
                for r in remedies
            )
        elif launch and explanation.live_bytes - launch.agent.live_bytes >= NOTICEABLE_BYTES:
            # Some of what they would drop has gone.
            remedies = tuple(r for r in remedies if r.kind != "drop")
            if shortage and not any(step.restarts for step in shortage.first):
                shortage = replace(shortage, first=(), first_frees_bytes=0)
        allowed = launch.gpus_to_suggest(state.gpus) if launch else ()
        finding = replace(finding, remedies=remedies, shortage=shortage)
        state = within_host_ram(state, explanation.host)
        finding = as_of_now(finding, state, kernel.holder_id, allowed, datetime.now(timezone.utc))
        # CUDA reads which GPUs it may use once, also where it then gets no memory.
        is_bound = bool(launch and launch.agent.status.get("cuda_loaded"))
        marked = (
            replace(remedy, restarts=is_bound) if remedy.kind == "use_gpu" else remedy
            for remedy in finding.remedies
        )
        return replace(finding, remedies=ranked(marked))

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        """Drop the explanations that a kernel's end or a rerun has outdated."""
        if event == "ended":
            self.latest.pop(kernel, None)
            self._keep(kernel, lambda explanation: False)
        elif event == "cell_entered" and kernel in self.latest:
            self._keep(
                kernel,
                lambda shown: not shown.cell or shown.cell.source != launch.cells.last_source,
            )
            latest = self.latest[kernel]
            if latest.crashed and not latest.dismissed:
                shortage = self.current(kernel, latest, self._state).shortage
                latest.dismissed = bool(shortage and shortage.over)
                self._announce(kernel.id)

    def on_reading(self, snapshot: Snapshot) -> None:
        """Announce each kernel whose explanations have changed with this reading."""
        self._state = snapshot.state
        for kernel, latest in list(self.latest.items()):
            for shown in (latest, *self._of_cells(kernel)):
                news = gist(self.current(kernel, shown, snapshot.state))
                if news != shown.announced:
                    shown.announced = news
                    self._announce(kernel.id)

    def _of_cells(self, kernel: Kernel) -> list[Explanation]:
        return self._by_kernel.get(kernel, [])

    def _keep(self, kernel: Kernel, stays: Callable[[Explanation], bool]) -> None:
        kept = list(filter(stays, before := self._of_cells(kernel)))
        if kept != before:
            self._by_kernel[kernel] = kept
            self._announce(kernel.id)


def _has_run_again(cell: Cell, launch: Launch) -> bool:
    """Return whether the latest cell has the same code as this one, but is a later run."""
    is_other_run = cell.execution_count not in (None, launch.cells.last_count)
    return is_other_run and cell.source == launch.cells.last_source
