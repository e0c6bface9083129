"""One kernel process, from its start to its end. A restart makes a new one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from jupyter_client.connect import KernelConnectionInfo

from ..agent.protocol import EVENT, VERSION
from ..attribution.activity import Cells
from ..attribution.owners import Root
from ..model import Gpu, RefusedError, Usage
from ..visible_devices import ORDER, VISIBLE, allowed_gpus, visible_gpus
from .link import AgentLink, Message

Event = Literal[
    "launched",
    "notebook_found",
    "agent_ready",
    "cell_started",
    "cell_entered",
    "cell_ended",
    "cell_failed",
    "framework_imported",
    "gate_waiting",
    "gate_left",
    "ended",
]

_TEXT_LIMIT = 65_536
# Longer than any gap between a kernel's "busy" and the start of the cell's code.
_LOST_IDLE_SECONDS = 5
_ACTION_SECONDS = 120


class Launch:
    def __init__(
        self,
        root: Root,
        inherited: Mapping[str, str],
        environment: Mapping[str, str],
        notify: Callable[[Launch, Event], None],
    ) -> None:
        self.root = root
        #: The environment that it would have had without us, and the one that it has.
        self.inherited = inherited
        self.environment = dict(environment)
        self.link: AgentLink | None = None
        self.has_agent = False
        #: Why it cannot have one.
        self.agent_refusal: str | None = None
        #: The agent's latest ``status`` reply.
        self.status: Message = {}
        self.status_is_old = False
        #: What only the traceback of an out-of-memory error keeps alive, by CUDA's ordinal.
        self.pinned_by_error: dict[int, int] = {}
        self.imported_framework = False
        #: The free memory that it needs to come back. Empty unless it is parked.
        self.resume_needs: tuple[Usage, ...] = ()
        self.peak_bytes = 0
        #: Silent requests, such as a variable inspector's, do not count.
        self.cells_run = 0
        self.last_source = ""
        self.last_count: int | None = None
        self.last_error = ""
        #: How it died, if it died by itself.
        self.returncode: int | None = None
        self.ended = False
        self._notify = notify
        self._executions: dict[str, float] = {}
        self._last_cell_ended: datetime | None = None
        self._install_over = asyncio.Event()
        self._turns = 0
        self._agent_jobs = 0
        self._agent_is_cold = True
        self._traceback_changed = False

    @property
    def id(self) -> str:
        return self.root.id

    @property
    def running(self) -> bool:
        """Whether a cell is running, or waiting at the gate."""
        return bool(self._executions)

    @property
    def parked(self) -> bool:
        return bool(self.resume_needs)

    def cells(self) -> Cells:
        return Cells(self.running, self._last_cell_ended, self._turns, self._agent_jobs > 0)

    def connect(self, connection: KernelConnectionInfo) -> None:
        self.link = AgentLink(connection)
        self.link.watch(self._on_message)

    async def install_agent(self) -> None:
        assert self.link
        try:
            if await self.link.install() != VERSION:
                raise RefusedError("no_agent", "It has the agent of another version of GPU Guard.")
        except RefusedError as refusal:
            self.agent_refusal = refusal.message
        else:
            if not self.ended:
                self.has_agent = self.status_is_old = True
                self._turns += 1
                self._notify(self, "agent_ready")
        self._install_over.set()

    async def wait_for_agent(self, seconds: float) -> None:
        """Give a kernel that is still starting the time to take the agent in."""
        if self.link and not self.running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._install_over.wait(), seconds)

    def close(self) -> None:
        self.ended, self.has_agent = True, False
        if self.link:
            self.link.close()

    async def ask(
        self, operation: str, *, within: float | None = 2, **arguments: object
    ) -> Message:
        """For operations that cost the kernel next to nothing."""
        if not (self.link and self.has_agent):
            starting = "This needs a Python kernel that has finished starting."
            raise RefusedError("no_agent", self.agent_refusal or starting)
        return await self.link.ask(operation, within=within, **arguments)

    async def work(
        self, operation: str, *, within: float | None = _ACTION_SECONDS, **arguments: object
    ) -> Message:
        """For operations whose CPU time must not be taken for the user's."""
        self._agent_jobs += 1
        try:
            return await self.ask(operation, within=within, **arguments)
        finally:
            self._agent_jobs -= 1
            self._turns += 1
            if operation not in ("inspect", "pinned_by_error", "preview_drop", "status"):
                self.status_is_old = True
                self._traceback_changed |= bool(self.pinned_by_error)

    async def refresh_status(self) -> None:
        self.status_is_old = False
        asked_at = time.monotonic()
        with suppress(RefusedError):
            # The first look at a framework compiles the agent's code for it.
            ask, self._agent_is_cold = self.work if self._agent_is_cold else self.ask, False
            self.status = await ask("status", within=None)
            self.imported_framework |= bool(self.status["frameworks"])
            if not self.status["running"] and not self.parked:
                # Under a flood of output, the message that ends a cell can be dropped.
                for key, began in list(self._executions.items()):
                    if began < asked_at - _LOST_IDLE_SECONDS:
                        self._end_execution(key)
            if self._traceback_changed and self.imported_framework and not self.running:
                parts = (await self.work("pinned_by_error"))["parts"]
                self._traceback_changed = False
                self.pinned_by_error = {part["ordinal"]: part["bytes"] for part in parts}

    def cuda_environment(self) -> dict[str, str]:
        """Its environment, with what its own code has done to the choice of GPUs."""
        current = dict(self.environment)
        for name in (VISIBLE, ORDER) if self.status else ():
            current.pop(name, None)
            if (value := self.status[name.lower()]) is not None:
                current[name] = value
        return current

    @property
    def overrides_choice(self) -> bool:
        """Whether its own code has set ``CUDA_VISIBLE_DEVICES``."""
        return self.cuda_environment().get(VISIBLE) != self.environment.get(VISIBLE)

    def gpus_to_suggest(self, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        """Those that choosing would move it to."""
        return () if self.overrides_choice else allowed_gpus(gpus, self.inherited)

    def devices(self, gpus: Sequence[Gpu], figures: Message | None = None) -> dict[str, Message]:
        """What its frameworks say they have, by GPU UUID: in ``figures``, or at the last status."""
        listed = (figures or self.status).get("devices")
        if self.parked or not listed:
            return {}
        by_ordinal = dict(enumerate(visible_gpus(gpus, self.cuda_environment()) or ()))
        devices = {}
        for device in listed:
            # CUDA spells the UUID of a MIG slice with another prefix than NVML does.
            named = (gpu for gpu in gpus if gpu.uuid[4:] == (device["uuid"] or "")[4:])
            if gpu := next(named, by_ordinal.get(device["ordinal"])):
                devices[gpu.uuid] = device
        return devices

    def _on_message(self, message: Message) -> None:
        kind, content, parent = message["msg_type"], message["content"], message["parent_header"]
        if kind == EVENT:
            if content["event"] == "framework_imported":
                self.imported_framework = self.status_is_old = self._agent_is_cold = True
            self._notify(self, content["event"])
        elif parent.get("msg_type") != "execute_request":
            return
        elif kind == "execute_input":
            self.last_source = content.get("code", "")[:_TEXT_LIMIT]
            self.last_count = content.get("execution_count")
            self.cells_run += 1
            self._notify(self, "cell_entered")
        elif kind == "error":
            lines = (
                *content.get("traceback", ()),
                f"{content.get('ename')}: {content.get('evalue')}",
            )
            self.last_error = "\n".join(lines)[-_TEXT_LIMIT:]
            self._traceback_changed = True
            self._notify(self, "cell_failed")
        elif content.get("execution_state") == "busy":
            self._executions[parent["msg_id"]] = time.monotonic()
            self._notify(self, "cell_started")
        else:
            self._end_execution(parent["msg_id"])

    def _end_execution(self, key: str) -> None:
        self._executions.pop(key, None)
        self._last_cell_ended = datetime.now(UTC)
        self._turns += 1
        self._traceback_changed |= bool(self.pinned_by_error)
        self.status_is_old = True
        self._notify(self, "cell_ended")
