"""Everything that one server's routes can ask for."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Literal

from jupyter_server.serverapp import ServerApp

from .._version import __version__
from ..actions import outside
from ..actions.dispatcher import Dispatcher
from ..actions.journal import Journal
from ..actions.on_kernels import KernelActions
from ..actions.request import ActionRequest
from ..attribution.survey import Survey
from ..concurrency import Tasks
from ..kernels.kernel import Kernel
from ..kernels.registry import KernelRegistry
from ..model import (
    Action,
    Cost,
    Finding,
    GoneError,
    Holder,
    HolderDetails,
    Outcome,
    RefusedError,
    State,
)
from ..monitor.monitor import Monitor
from ..parking.service import Parking
from ..policy.warning import Thresholds
from ..preferences import Preferences
from ..settings import GpuGuardSettings
from ..visible_devices import allowed_gpus, visible_gpus
from .beat import Beat
from .explanations import Cell, Explanations
from .failures import Failures
from .idle_keeper import IdleKeeper
from .peaks import Peaks
from .placement import Placement
from .reports import doctor_report, holder_details
from .start_warnings import StartWarnings


class Guard:
    def __init__(
        self,
        server: ServerApp,
        settings: GpuGuardSettings,
        log: logging.Logger,
        emit: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self.settings, self.log, self.emit = settings, log, emit
        tasks = self._tasks = Tasks(log)
        preferences = self._preferences = Preferences(settings)
        registry = self.registry = KernelRegistry(server, preferences, tasks)
        survey = Survey(anonymize=settings.anonymize_users)
        monitor = self.monitor = Monitor(survey, registry, tasks, log)
        self.journal = Journal(log, emit)
        dispatcher = self._dispatcher = Dispatcher(monitor, self.journal, settings, tasks)

        thresholds = Thresholds(settings.warn_below_bytes, settings.warn_below_fraction)
        self._warnings = StartWarnings(monitor, thresholds, tasks, self._announce)
        self._placement = Placement(monitor, preferences, settings, tasks, self._on_placed)
        self._explanations = Explanations(self._announce)
        self._failures = Failures(monitor, settings, tasks, self._explanations)
        self._parking = Parking(registry, monitor, dispatcher, preferences, tasks, self._announce)
        self._idle = IdleKeeper(
            registry, dispatcher, self.journal, preferences, settings, thresholds, tasks
        )
        self._beat = Beat(server, registry, monitor, settings, tasks)
        peaks, on_kernels = Peaks(registry), KernelActions(registry, server.session_manager)

        registry.placement = self._placement.for_launch
        followers = (
            self._warnings,
            self._placement,
            self._explanations,
            self._failures,
            self._parking,
            self._beat,
            peaks,
        )
        registry.listeners += [lambda *_: monitor.changed(), *(one.on_event for one in followers)]
        observers = (
            self._warnings,
            self._explanations,
            self._failures,
            self._parking,
            self._idle,
            self._beat,
            peaks,
        )
        monitor.observers += [observer.on_reading for observer in observers]
        monitor.amendments += [self._parking.amend, dispatcher.with_progress]
        dispatcher.performers |= {
            "release": on_kernels.release,
            "drop": on_kernels.drop,
            "restart": on_kernels.restart,
            "shutdown": on_kernels.shutdown,
            "end": outside.end,
            "park": self._parking.park,
            "resume": self._parking.resume,
        }
        dispatcher.appraisers |= {
            "drop": on_kernels.cost_of_drop,
            "restart": partial(on_kernels.cost_of_restart, "restart"),
            "shutdown": partial(on_kernels.cost_of_restart, "shutdown"),
            "end": outside.cost_of_end,
        }

    def start(self) -> None:
        self._beat.start()

    def close(self) -> None:
        self.registry.close()
        self._tasks.cancel()
        self.monitor.close()

    @property
    def has_kernels(self) -> bool:
        return bool(self.registry.kernels)

    @property
    def latest(self) -> State | None:
        return self.monitor.latest.state if self.monitor.latest else None

    @property
    def latest_at(self) -> datetime | None:
        return self.monitor.latest.at if self.monitor.latest else None

    async def state(self, *, background: bool = False) -> State:
        return (await self.monitor.recent(background=background)).state

    async def act(self, holder_id: str, action: Action, request: ActionRequest) -> Outcome:
        return await self._dispatcher.act(holder_id, action, request)

    async def appraise(self, holder_id: str, action: Action, request: ActionRequest) -> Cost:
        return await self._dispatcher.appraise(holder_id, action, request)

    def amend_state(self, amend: Callable[[State], State]) -> None:
        self.monitor.amendments.append(amend)

    def add_action(
        self, action: Action, perform: Callable[[Holder, ActionRequest], Awaitable[Outcome]]
    ) -> None:
        self._dispatcher.performers[action] = lambda order: perform(order.holder, order.request)

    async def answer_for_owner(
        self, gpus: Collection[str], asker: str
    ) -> tuple[Literal["release", "park"], Outcome] | None:
        return await self._idle.answer_for_owner(await self.monitor.recent(), gpus, asker)

    async def holder(self, holder_id: str) -> HolderDetails:
        snapshot = await self.monitor.recent()
        if (holder := snapshot.state.holder(holder_id)) is None:
            raise GoneError("No such holder has GPU memory now.")
        local = holder.kernel and not holder.kernel.remote
        launch = self.registry.launch_of(holder_id) if local else None
        return await holder_details(self.monitor, holder, launch)

    async def kernel(self, kernel_id: str) -> dict[str, Any]:
        kernel = await self.registry.find(kernel_id)
        state = await self.state(background=True)
        gpus = state.gpus
        launch, choices = kernel.launch, kernel.choices
        standing = self._warnings.by_launch.get(kernel.holder_id)
        diagnosis = self._explanations.latest.get(kernel)
        visible = visible_gpus(gpus, launch.cuda_environment()) if launch else None
        allowed = allowed_gpus(gpus, launch.inherited) if launch else ()
        return {
            "warning": standing and standing.finding,
            "diagnosis": diagnosis and self._explanations.current(kernel, diagnosis, state),
            "explanations": self._explanations.under_cells(kernel, state),
            "crashed": bool(diagnosis and diagnosis.crashed),
            "on_cpu": bool(diagnosis and diagnosis.on_cpu),
            "diagnosis_dismissed": bool(diagnosis and diagnosis.dismissed),
            "waiting": self._parking.waiting(kernel.holder_id),
            "holder_id": kernel.holder_id,
            "wants_gpu": choices.used_gpu or bool(launch and launch.imported_framework),
            "warning_seen": bool(standing and standing.seen),
            "muted": choices.muted,
            "pinned": choices.pinned,
            "grow_on_demand": self._placement.grows_on_demand(choices),
            "last_peak_bytes": standing and standing.last_peak_bytes,
            "gpus": choices.gpus,
            "allowed_gpus": [gpu.uuid for gpu in allowed],
            "visible_gpus": None if visible is None else [gpu.uuid for gpu in visible],
            "choice_overridden": bool(launch and launch.overrides_choice),
            "needs_restart": self._placement.needs_restart(kernel),
            "choice_pending": self._placement.is_pending(kernel),
        }

    async def change_kernel(self, kernel_id: str, changes: dict[str, Any]) -> dict[str, Any]:
        kernel = await self.registry.find(kernel_id)
        self._preferences.check_unlocked(changes)
        seen = changes.pop("warning_seen", None)
        dismissed = changes.pop("diagnosis_dismissed", None)
        if explanation := changes.pop("explanation_dismissed", None):
            self._explanations.dismiss(kernel, explanation)
        if copy := changes.pop("saved_as", None):
            self.registry.copy_choices(kernel, copy)
        if "gpus" in changes:
            self._placement.check(kernel, changes["gpus"], (await self.monitor.fresh()).state)
        self.registry.change_choices(kernel, changes)
        if seen is not None and (standing := self._warnings.by_launch.get(kernel.holder_id)):
            standing.seen = seen
        if dismissed is not None and (diagnosis := self._explanations.latest.get(kernel)):
            diagnosis.dismissed = dismissed
        if kernel.launch and changes.keys() & {"gpus", "grow_on_demand"}:
            if "gpus" in changes:
                self._placement.choose_again(kernel.launch, changes["gpus"])
            await self._placement.apply(kernel, patiently=True)
            await self.monitor.fresh(background=True)
        self.monitor.changed()
        self._announce(kernel.id)
        return await self.kernel(kernel_id)

    async def explain_output(self, kernel_id: str, text: str, cell: Cell) -> Finding | None:
        return await self._failures.explain(await self.registry.find(kernel_id), text, cell)

    async def doctor(self, kernel_id: str | None) -> object:
        kernel = await self.registry.find(kernel_id) if kernel_id else None
        return await doctor_report(await self.state(), kernel)

    def preferences(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "allow_park": self._preferences.in_force("allow_park"),
            "grow_on_demand": self._preferences.in_force("grow_on_demand"),
            "locked": self._preferences.locked(),
            "park_proof": self._parking.proofs.summary(self.latest),
            "idle_policy": self._idle.describe(),
        }

    async def change_preferences(self, changes: dict[str, bool]) -> dict[str, Any]:
        self._preferences.change(changes)
        self.monitor.changed()
        if changes.get("allow_park"):
            self._tasks.start(self._parking.prove_if_allowed())
        if "grow_on_demand" in changes:
            await asyncio.gather(*map(self._placement.apply, self.registry.kernels.values()))
        return self.preferences()

    async def follow_file(self, source: str, target: str | None) -> None:
        """Keep a notebook's choices and its kernel through a rename, also while it is closed."""
        at = self.registry.notebook_at
        with suppress(RefusedError):
            self._preferences.move(at(source), at(target) if target else None)
        if target:
            await self.registry.follow_rename(source, target)
            self.monitor.changed()

    def _on_placed(self, kernel: Kernel) -> None:
        self._warnings.judge_soon(kernel)
        self._announce(kernel.id)

    def _announce(self, kernel_id: str) -> None:
        self.emit("kernel", {"kernel_id": kernel_id})
