"""Puts the parts together for one set of kernels."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from .._version import __version__
from ..actions import ollama, outside
from ..actions.adoption import OutsideKernels
from ..actions.dispatcher import Dispatcher
from ..actions.journal import Journal
from ..actions.on_kernels import KernelActions
from ..actions.parking.by_driver import ByDriver
from ..actions.parking.by_tensors import ByTensors
from ..actions.parking.host_ram import HostRam
from ..actions.parking.offer import with_park_offers
from ..actions.parking.self_tests import DriverSelfTests
from ..actions.parking.service import Parking
from ..actions.request import ActionContext, ActionHandler, ActionRequest, CostEstimator
from ..actions.under_way import UnderWay
from ..attribution.snapshot import Snapshot
from ..attribution.survey import Survey
from ..codec import StateEncoder
from ..concurrency import Signal, Tasks
from ..diagnosis.advice.cell_notices import CellNotices
from ..diagnosis.advice.denials import Denials
from ..diagnosis.advice.explanations import Explanations
from ..diagnosis.advice.failures import Failures
from ..diagnosis.advice.start_warnings import StartWarnings
from ..diagnosis.advice.waited_runs import WaitedRuns
from ..diagnosis.advice.waits import Waits, with_queue, with_turns
from ..kernels.kernel import Kernel
from ..kernels.monitor.background import BackgroundReadings
from ..kernels.monitor.monitor import Monitor, View
from ..kernels.other_guards import OtherGuards
from ..kernels.pins import Pins
from ..kernels.placement.service import Placement
from ..kernels.record.recorder import Recorder
from ..kernels.registry import KernelRegistry
from ..kernels.source import KernelSource, Origin
from ..model import (
    Action,
    EffectivePreferences,
    Outcome,
    RefusedError,
    State,
)
from ..preferences import Choices, Preferences
from ..scheduler.bulk import chosen_on, evict_all
from ..scheduler.client import Client
from ..scheduler.idle.policy import IdlePolicyRunner
from ..scheduler.kernels.allocations import Allocations
from ..scheduler.kernels.before_cells import BeforeCells
from ..scheduler.kernels.evictor import Evictor
from ..scheduler.kernels.growth import Growth
from ..scheduler.kernels.held_cells import HeldCells
from ..scheduler.kernels.notes import Notes
from ..scheduler.kernels.reporter import Reporter
from ..scheduler.kernels.resumes import Resumes, room_for_self_test
from ..scheduler.kernels.scripts import Scripts
from ..scheduler.kernels.switch import TurnsSwitch
from ..scheduler.log import Log
from ..scheduler.thresholds import Thresholds
from ..settings import GpuGuardSettings


class OtherUsers(Protocol):
    """What a guard on a JupyterHub knows of the other users, and can ask of them."""

    def view(self, snapshot: Snapshot) -> State: ...

    async def ask(self, context: ActionContext) -> Outcome: ...


class Guard:
    """Watches the kernels of one source.

    ``emit`` publishes an event by its name. The logic is in the parts, which this class only builds
    and connects.
    """

    def __init__(
        self,
        source: KernelSource,
        settings: GpuGuardSettings,
        log: logging.Logger,
        emit: Callable[[str, dict[str, Any]], None],
        other_users: OtherUsers | None = None,
    ) -> None:
        self.settings, self.log, self.emit = settings, log, emit
        #: To be called when the state has changed between two readings.
        self.changed: Signal[[]] = Signal(log)
        tasks = self.tasks = Tasks(log)
        preferences = self.preferences = Preferences(settings)
        registry = self.registry = KernelRegistry(source, preferences, tasks)
        self_tests = self._self_tests = DriverSelfTests(self.changed)
        scheduler = self.scheduler = Client(tasks)
        scheduler.status_changed.connect(self.changed)
        under_way = UnderWay(self.changed)

        self.encoder = StateEncoder()
        other_guards = self.other_guards = OtherGuards(self.changed)
        views: list[View] = [other_users.view] if other_users else []
        views += [partial(with_park_offers, preferences, self_tests), under_way.view]
        self.pins = Pins(registry, preferences, log)
        views += [other_guards.view, self.pins.view]
        views += [partial(with_turns, preferences), partial(with_queue, scheduler, registry)]
        survey = Survey(anonymize=settings.anonymize_users, allow_unload=settings.allow_unload)
        monitor = self.monitor = Monitor(survey, registry, views, self.changed, tasks)
        self._background = BackgroundReadings(registry, monitor, settings, tasks)
        self._recorder = Recorder(registry, monitor, tasks)

        host_ram = HostRam()
        reserve = partial(room_for_self_test, scheduler)
        self._by_driver = ByDriver(self_tests, host_ram, monitor, reserve, preferences, tasks)
        parking = self._parking = Parking(
            {"tensors": ByTensors(host_ram), "driver": self._by_driver},
            registry,
            under_way,
            tasks,
        )
        journal = self.journal = Journal(log, emit)
        self.user_log = Log()
        journal.recorded.connect(self.user_log.add_action)
        dispatcher = self.dispatcher = Dispatcher(
            *_actions(KernelActions(registry), parking, other_users),
            monitor,
            under_way,
            journal,
            settings.action_timeout,
            tasks,
        )

        self._evictor = Evictor(scheduler, registry, monitor, dispatcher, preferences)
        scripts = self.scripts = Scripts(scheduler, registry, tasks)
        self._reporter = Reporter(
            scheduler,
            monitor,
            dispatcher,
            self._evictor,
            scripts,
            lambda: self.placement.newcomers(),
            tasks,
        )
        self.held_cells = HeldCells(scheduler, registry, monitor, settings, tasks)
        self._resumes = Resumes(
            scheduler, registry, monitor, dispatcher, parking, preferences, tasks
        )
        growth = Growth(scheduler, registry, tasks)
        self._allocations = Allocations(
            scheduler, registry, monitor, growth, scripts, preferences, settings, tasks
        )
        self.turns = TurnsSwitch(
            scheduler, registry, monitor, self._allocations, preferences, tasks
        )
        before_cells = BeforeCells(scheduler, registry, monitor, preferences, settings, tasks)
        self.notes = Notes(scheduler, registry, self.announce)
        self.waited_runs = WaitedRuns(scheduler, registry, self.announce)
        waits = self.waits = Waits(scheduler, self.held_cells, registry, monitor, self.announce)

        thresholds = Thresholds(settings.warn_below_bytes, settings.warn_below_fraction)
        self._idle = IdlePolicyRunner(monitor, dispatcher, journal, settings, thresholds, tasks)
        self.warnings = StartWarnings(
            registry, monitor, thresholds, preferences, tasks, self.announce
        )
        self.placement = Placement(
            registry,
            monitor,
            preferences,
            settings,
            tasks,
            self._on_placed,
            lambda: scheduler.status.newcomers,
        )
        self.explanations = Explanations(
            registry, monitor, self.announce, before_cells.after_failure
        )
        self.failures = Failures(
            registry, monitor, settings, tasks, self.explanations, Denials(scheduler)
        )
        self._notices = CellNotices(waits, self.notes, self.explanations, tasks)
        self.outside = OutsideKernels(
            registry, monitor, dispatcher, self._by_driver, other_guards, tasks
        )

    def start(self) -> None:
        """Begin the background readings."""
        self._background.start()

    def close(self) -> None:
        """Stop all background work. The kernels go on running."""
        self._parking.close()
        self.registry.close()
        for kernel in self.monitor.unguarded.values():
            kernel.close()
        self._allocations.close()
        self.scheduler.close()
        self.user_log.close()
        self.tasks.cancel()
        self.monitor.close()

    @property
    def has_kernels(self) -> bool:
        return bool(self.registry.kernels)

    @property
    def pin_timeout(self) -> float | None:
        """For how many idle seconds a pin protects a kernel from a Hub's other users."""
        return self._evictor.pin_timeout

    @property
    def latest(self) -> State | None:
        """The state at the latest reading, however old, or ``None`` before the first."""
        return self.monitor.latest.state if self.monitor.latest else None

    @property
    def latest_at(self) -> datetime | None:
        return self.monitor.latest.at if self.monitor.latest else None

    async def state(self, *, background: bool = False) -> State:
        """Return a state that is at most a second old. In the ``background`` it wakes no GPU."""
        return (await self.monitor.recent(background=background)).state

    def end_launch(self, kernel_id: str, returncode: int | None) -> None:
        """Note that a kernel's process has ended, or is about to be restarted.

        ``returncode`` is given if it died by itself.
        """
        if (kernel := self.registry.kernels.get(kernel_id)) and kernel.launch:
            kernel.launch.returncode = returncode
            self.registry.end(kernel)

    def variables_for_launch(self, kernel_id: str, origin: Origin) -> Mapping[str, str]:
        """Return the environment variables that carry out a notebook's choices in a new kernel."""
        if kernel := self.registry.kernels.get(kernel_id):
            choices = kernel.choices
        else:
            choices = self.choices_for(origin.notebook) if origin.notebook else Choices()
        return self.placement.for_launch(origin.mark, choices, origin.inherited)

    def for_scripts(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return a new kernel's or terminal's environment, so that what it starts takes turns."""
        return self._allocations.for_scripts(environment)

    def script_socket(self) -> str | None:
        """Return the socket on which scripts ask for room, while turns are on."""
        return self._allocations.socket_name()

    async def evict_all(self, action: Action, request: ActionRequest) -> Outcome:
        """Release or park every kernel on the request's GPUs that may give way."""
        chosen = chosen_on(await self.state(), action, request)
        return await evict_all(self.dispatcher, [(holder, action) for holder in chosen], request)

    async def answer_for_owner(
        self, gpus: Collection[str], asker: str
    ) -> tuple[Literal["release", "park"], Outcome] | None:
        if any(kernel.listing.connections for kernel in self.registry.kernels.values()):
            return None  # The owner is there to answer.
        return await self._idle.answer_for_owner(await self.state(), gpus, asker)

    def choices_for(self, notebook: Path) -> Choices:
        """Return what the user has chosen for a notebook, and its last peaks."""
        return self.preferences.of_notebook(notebook)

    async def effective_preferences(self) -> EffectivePreferences:
        """Return the user's choices for all notebooks, as they are in force."""
        await self.preferences.refresh()
        return EffectivePreferences(
            version=__version__,
            allow_park=self.preferences.in_force("allow_park"),
            grow_on_demand=self.preferences.in_force("grow_on_demand"),
            take_turns=self.preferences.in_force("take_turns"),
            park_consent=self.preferences.consents_to_parking(),
            pin_timeout=self.pin_timeout,
            locked=tuple(self.preferences.locked()),
            park_proof=self._self_tests.summary(self.latest),
            idle_policy=self._idle.describe(self.latest),
        )

    async def change_preferences(self, changes: dict[str, bool]) -> EffectivePreferences:
        """Store the changes, apply them to the running kernels, and return the preferences."""
        await self.preferences.change(changes)
        self.changed()
        if changes.get("allow_park") or changes.get("park_consent"):
            self.tasks.start(self._by_driver.run_self_test())
        if changes.keys() & {"grow_on_demand", "take_turns"}:
            await self._apply_preferences()
        return await self.effective_preferences()

    def follow_hub(self, *, take_turns: bool, pin_timeout: float | None) -> None:
        """Follow a Hub admin's choices. Only this server's setting overrules the one for turns."""
        self._evictor.pin_timeout = pin_timeout
        if take_turns != self.preferences.hub_takes_turns:
            self.preferences.hub_takes_turns = take_turns
            self.changed()
            self.tasks.start(self._apply_preferences())

    async def follow_file(self, source: str, target: str | None) -> None:
        """Keep a notebook's choices through a rename, also while it is closed."""
        at = self.registry.source.notebook_at
        with suppress(RefusedError):
            await self.preferences.move(at(source), at(target) if target else None)

    async def _apply_preferences(self) -> None:
        placing = map(self.placement.apply, self.registry.kernels.values())
        await asyncio.gather(*placing, *self.turns.apply())
        self._reporter.report_soon()

    def _on_placed(self, kernel: Kernel) -> None:
        self.warnings.judge_soon(kernel)
        self._reporter.report_soon()  # So that a Hub's other users hear of it.
        self.announce(kernel.id)

    def announce(self, kernel_id: str) -> None:
        """Tell the pages, or an outside kernel's output, that a kernel's notices have changed."""
        self.emit("kernel", {"kernel_id": kernel_id})
        if kernel := self.registry.kernels.get(kernel_id):
            self._notices.catch_up(kernel)


def _actions(
    on_kernels: KernelActions, parking: Parking, other_users: OtherUsers | None
) -> tuple[dict[Action, ActionHandler], dict[Action, CostEstimator]]:
    handlers: dict[Action, ActionHandler] = {
        "release": on_kernels.release,
        "drop": on_kernels.drop,
        "restart": on_kernels.restart,
        "shutdown": on_kernels.shutdown,
        "end": outside.end,
        "unload": ollama.unload,
        "park": parking.park,
    }
    if other_users:
        handlers["ask"] = other_users.ask
    return handlers, {
        "drop": on_kernels.cost_of_drop,
        "release": on_kernels.cost_of_release,
        "park": parking.cost_of_park,
        "restart": partial(on_kernels.cost_of_restart, "restart"),
        "shutdown": partial(on_kernels.cost_of_restart, "shutdown"),
        "end": outside.cost_of_end,
        "unload": ollama.cost_of_unload,
    }
