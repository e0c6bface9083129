"""Connects a guard to a Jupyter server's kernels, events, metrics and requests."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jupyter_server.serverapp import ServerApp
from tornado.httputil import HTTPServerRequest

from ..guard import Guard
from ..settings import GpuGuardSettings
from . import metrics
from .api.hub_routes import hub_routes
from .api.routes import ROUTES
from .api.routing import answer
from .kernels import ServerKernels

if TYPE_CHECKING:
    from ..hub.client.reporter import HubClient


class Extension:
    """All of the extension that the server's start does not wait for."""

    def __init__(self, server: ServerApp, settings: GpuGuardSettings, log: logging.Logger) -> None:
        assert server.event_logger
        self._events = server.event_logger
        self._kernels = ServerKernels(server)
        self._hub: HubClient | None = None
        if settings.hub_service_url:
            from ..hub.client import neighbours, reporter  # Their imports come with JupyterHub.

            others = neighbours.Neighbours(settings)
            self.guard = Guard(self._kernels, settings, log, self._emit, others)
            self._hub = reporter.HubClient(self.guard, others)
        else:
            self.guard = Guard(self._kernels, settings, log, self._emit)
        self._routes = ROUTES + hub_routes(self._hub.inbox if self._hub else None)
        self._unregister_metrics = metrics.register(self.guard)

    def start(self) -> None:
        """Begin the background work."""
        self.guard.start()
        if self._hub:
            self._hub.start()

    async def stop(self) -> None:
        """End it, and let go of the outside kernels."""
        if self._hub:
            await self._hub.stop()
        self._unregister_metrics()
        await self.guard.outside.leave()
        self.guard.close()

    async def answer(self, request: HTTPServerRequest, user: str) -> tuple[int, str | bytes]:
        """Return the status and the JSON for a request to the API."""
        return await answer(self._routes, self.guard, request, user)

    def for_kernel(self, manager: Any, given: Mapping[str, str]) -> Mapping[str, str]:
        """Return the environment for a kernel that is about to start."""
        return self._kernels.prepare_launch(self.guard, manager, given)

    async def follow_rename(self, source: str, target: str) -> None:
        """Keep a notebook's choices and its session in step with its new path."""
        await self.guard.follow_file(source, target)
        await self._kernels.follow_rename(source, target)
        await self.guard.registry.sync()
        self.guard.changed()

    def _emit(self, name: str, data: dict[str, Any]) -> None:
        self._events.emit(schema_id=f"urn:jupyter-gpu-guard:{name}:v1", data=data)
