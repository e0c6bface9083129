"""Warns of a full GPU when a kernel starts, and again when it first imports a GPU framework."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from ...attribution.snapshot import Snapshot
from ...concurrency import Tasks
from ...driver.visible_devices import default_gpu
from ...kernels.kernel import Kernel
from ...kernels.launch import Event, Launch
from ...kernels.monitor.monitor import Monitor
from ...kernels.registry import KernelRegistry
from ...model import Finding, Remedy, State, gist
from ...preferences import Preferences
from ...scheduler.options import may_evict
from ...scheduler.thresholds import Thresholds
from .warning import start_warning


@dataclass
class LaunchWarning:
    """One launch's warning."""

    kernel: Kernel
    launch: Launch
    last_peak_bytes: int | None
    finding: Finding | None = None
    seen: bool = False
    #: It is to be judged on the next good reading.
    due: bool = True
    judged_on_import: bool = False


class StartWarnings:
    """Keeps each launch's warning current. ``announce`` tells the pages of a change."""

    def __init__(
        self,
        registry: KernelRegistry,
        monitor: Monitor,
        thresholds: Thresholds,
        preferences: Preferences,
        tasks: Tasks,
        announce: Callable[[str], None],
    ) -> None:
        self.by_launch: dict[str, LaunchWarning] = {}
        self._monitor = monitor
        self._thresholds = thresholds
        self._preferences = preferences
        self._tasks = tasks
        self._announce = announce
        registry.events.connect(self.on_event)
        monitor.readings.connect(self.on_reading)

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        """Judge a launch again when something happens that could call for a warning."""
        if event == "launched":
            self.by_launch[launch.id] = LaunchWarning(kernel, launch, kernel.choices.peak_bytes)
            self.judge_soon(kernel)
        elif event == "ended":
            if self.by_launch.pop(launch.id).finding:
                self._announce(kernel.id)
        elif event == "notebook_found":
            self.by_launch[launch.id].last_peak_bytes = kernel.choices.peak_bytes
            self.judge_soon(kernel)
        elif event == "framework_imported" and not self.by_launch[launch.id].judged_on_import:
            self.by_launch[launch.id].judged_on_import = True
            self.judge_soon(kernel)
            self._announce(kernel.id)

    def judge_soon(self, kernel: Kernel) -> None:
        """Take a fresh reading in the background, and update the kernel's warning from it."""
        if warning := self.by_launch.get(kernel.holder_id):
            self._tasks.start(self._judge_on_fresh_reading(warning))

    def on_reading(self, snapshot: Snapshot) -> None:
        """Update the warnings that are shown or due. One goes when the memory is back."""
        for warning in self.by_launch.values():
            if warning.finding or warning.due:
                self._judge(warning, snapshot.state)

    async def _judge_on_fresh_reading(self, warning: LaunchWarning) -> None:
        warning.due = False
        state = (await self._monitor.fresh(confirm=True, background=True)).state
        warning.due = True
        self._judge(warning, state)

    def _judge(self, warning: LaunchWarning, state: State) -> None:
        launch = warning.launch
        if state.status != "ok" or launch.ended:
            return
        finding = None
        gpu, holder = default_gpu(state, launch.cuda_environment()), state.holder(launch.id)
        # Once it has shown which GPUs it uses, the default is only a concern if it is among them.
        uses_others_only = gpu and holder and holder.usage and not holder.is_on(gpu.uuid)
        if gpu and not uses_others_only:
            finding = start_warning(
                state,
                gpu,
                launch.id,
                thresholds=self._thresholds,
                last_peak_bytes=warning.last_peak_bytes,
                allowed_gpus=launch.gpus_to_suggest(state.gpus),
                now=datetime.now(timezone.utc),
            )
        if finding and any(self._happens_by_itself(remedy, state) for remedy in finding.remedies):
            finding = None
        before, warning.finding, warning.due = warning.finding, finding, False
        if finding is None:
            warning.seen = False
        if gist(before) != gist(finding):
            self._announce(warning.kernel.id)

    def _happens_by_itself(self, remedy: Remedy, state: State) -> bool:
        """Return whether taking turns would carry out this remedy, so no warning is needed."""
        preferences, holder = self._preferences, state.holder(remedy.holder or "")
        if not (holder and preferences.in_force("take_turns")):
            return False
        if remedy.method == "driver" and not preferences.consents_to_parking():
            return False
        # Its own guard has the same choice to go by.
        if holder.kernel:
            holder = replace(holder, kernel=replace(holder.kernel, guarded_elsewhere=False))
        elif not holder.unloads:
            return False
        gives_way = remedy.kind in ("release", "unload", "park") and may_evict(holder, remedy.kind)
        return gives_way and all(self._happens_by_itself(other, state) for other in remedy.also)
