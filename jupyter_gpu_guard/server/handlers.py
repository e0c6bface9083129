"""The routes of ``openapi.yaml``."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any, get_args

from ..actions.request import ActionRequest
from ..advice.explanations import Cell
from ..model import Action
from ..monitor.history import INTERVAL_SECONDS
from .base import GuardHandler, reads, writes
from .bodies import BadRequestError


class StateHandler(GuardHandler):
    @reads
    async def get(self) -> None:
        state = await self.guard.state(background="background" in self.request.arguments)
        self.finish(self.settings["gpu_guard_encoder"].encode(state))


class HistoryHandler(GuardHandler):
    @reads
    async def get(self) -> None:
        samples = self.guard.monitor.history.recent(datetime.now(UTC))
        self.reply({"interval_seconds": INTERVAL_SECONDS, "gpus": samples})


class HolderHandler(GuardHandler):
    @reads
    async def get(self, holder_id: str) -> None:
        self.reply(await self.guard.holder(holder_id))


class ActionHandler(GuardHandler):
    @writes
    async def post(self, holder_id: str, action: Any) -> None:
        if action not in get_args(Action):
            raise BadRequestError(f"The actions are: {', '.join(get_args(Action))}.")
        body = self.body("ActionRequest")
        body |= {name: tuple(body.get(name, ())) for name in ("names", "pids")}
        dry_run = body.pop("dry_run", False)
        request = ActionRequest(self.current_user.username, **body)
        if action == "drop" and not (request.names or request.history):
            raise BadRequestError("Say what to drop, with names or history.")
        if dry_run and action not in ("drop", "restart", "shutdown", "end"):
            raise BadRequestError("Only drop, restart, shutdown and end have a dry run.")
        perform = self.guard.dispatcher.appraise if dry_run else self.guard.dispatcher.act
        self.reply(await perform(holder_id, action, request))


class KernelHandler(GuardHandler):
    @reads
    async def get(self, kernel_id: str) -> None:
        self.reply(await self.guard.kernel(kernel_id))

    @writes
    async def patch(self, kernel_id: str) -> None:
        self.reply(await self.guard.change_kernel(kernel_id, self.body("KernelChange")))


class WaitHandler(GuardHandler):
    @writes
    async def post(self, kernel_id: str) -> None:
        body = self.body("WaitRequest")
        self.reply(await self.guard.wait(kernel_id, int(body.pop("needed_bytes")), **body))

    @writes
    async def delete(self, kernel_id: str) -> None:
        self.reply(await self.guard.stop_waiting(kernel_id))


class RunParkedHandler(GuardHandler):
    @writes
    async def post(self, kernel_id: str) -> None:
        self.body("Nothing")
        self.reply(await self.guard.run_parked(kernel_id))


class OutputHandler(GuardHandler):
    @writes
    async def post(self, kernel_id: str) -> None:
        body = self.body("CellOutput")
        cell = Cell(body.get("source", ""), body.get("execution_count"))
        finding = await self.guard.explain_output(kernel_id, body["text"], cell)
        self.reply({"diagnosis": finding})


class DoctorHandler(GuardHandler):
    @reads
    async def get(self) -> None:
        kernel_id = self.request.arguments.get("kernel_id", [b""])[-1].decode(errors="replace")
        self.reply(await self.guard.doctor(kernel_id))


class PreferencesHandler(GuardHandler):
    @reads
    async def get(self) -> None:
        self.reply(await self.guard.preferences())

    @writes
    async def patch(self) -> None:
        self.reply(await self.guard.change_preferences(self.body("PreferencesChange")))


class JournalHandler(GuardHandler):
    @reads
    async def get(self) -> None:
        self.reply({"entries": list(self.guard.journal.entries)})


ROUTES: list[tuple[str, type[GuardHandler]]] = [
    ("state", StateHandler),
    ("history", HistoryHandler),
    ("holders/([^/]+)", HolderHandler),
    ("holders/([^/]+)/([^/]+)", ActionHandler),
    ("kernels/([^/]+)", KernelHandler),
    ("kernels/([^/]+)/wait", WaitHandler),
    ("kernels/([^/]+)/run-parked", RunParkedHandler),
    ("kernels/([^/]+)/output", OutputHandler),
    ("doctor", DoctorHandler),
    ("preferences", PreferencesHandler),
    ("journal", JournalHandler),
]
