"""The routes of ``openapi.yaml`` for requests between the users of a JupyterHub."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..model import GoneError
from .base import GuardHandler, reads, writes

if TYPE_CHECKING:
    from ..hub.client.inbox import Inbox


class InboxHandler(GuardHandler):
    @property
    def inbox(self) -> Inbox | None:
        client = self.settings.get("gpu_guard_hub")
        return client.inbox if client else None


class RequestsHandler(InboxHandler):
    @reads
    async def get(self) -> None:
        inbox = self.inbox
        incoming, outgoing = (inbox.incoming(), inbox.outgoing()) if inbox else ([], [])
        self.reply({"incoming": incoming, "outgoing": outgoing})


class AnswerHandler(InboxHandler):
    @writes
    async def post(self, request_id: str) -> None:
        choice = self.body("Answer")["answer"]
        if self.inbox is None:
            raise GoneError("There are no requests without the JupyterHub service.")
        self.reply(await self.inbox.answer(request_id, choice, self.current_user.username))


ROUTES = [("requests", RequestsHandler), ("requests/([^/]+)", AnswerHandler)]
