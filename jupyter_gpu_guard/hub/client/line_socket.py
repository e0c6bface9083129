"""The WebSocket to the service, which carries the line and, while it is open, the reports."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from tornado.websocket import WebSocketClientConnection, WebSocketClosedError

from ..messages import Directions, FromServer, FromService, News, Report, Standing


class LineSocket:
    def __init__(self, socket: WebSocketClientConnection) -> None:
        self.is_open = True
        self._socket = socket
        self._news: asyncio.Queue[News | None] = asyncio.Queue()

    async def directions(self) -> AsyncIterator[Directions]:
        while self.is_open and (text := await self._socket.read_message()) is not None:
            message = FromService.model_validate_json(text)
            if message.news:
                self._news.put_nowait(message.news)
            if message.directions:
                yield message.directions

    def tell(self, standing: Standing) -> None:
        self._send(FromServer(standing=standing))

    async def report(self, report: Report, patience: float) -> News | None:
        """``None`` if the socket has closed, as it does when no answer comes."""
        self._send(FromServer(report=report))
        with suppress(asyncio.TimeoutError):
            return await asyncio.wait_for(self._news.get(), patience)
        self.close()
        return None

    def close(self) -> None:
        self.is_open = False
        self._news.put_nowait(None)
        self._socket.close()

    def _send(self, message: FromServer) -> None:
        """Whoever reads the directions hears that it has closed."""
        with suppress(WebSocketClosedError):
            sending = self._socket.write_message(message.model_dump_json())
            sending.add_done_callback(lambda sent: sent.cancelled() or sent.exception())
