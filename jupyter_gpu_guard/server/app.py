"""The extension application, whose traits are the settings.

It only puts its hooks and its handler in place. The guard is loaded once the server listens, or at
its first use, so that it adds next to nothing to the server's start.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyter_server.extension.application import ExtensionApp
from jupyter_server.serverapp import ServerApp

from ..agent.protocol import MESSAGE_TYPES
from ..concurrency import import_in_thread
from ..settings import GpuGuardSettings
from .api import API_ROOT
from .handler import GuardHandler
from .hooks import hook_kernel_launches, hook_terminal_launches

if TYPE_CHECKING:
    from .extension import Extension

_CONTENTS_EVENTS = "https://events.jupyter.org/jupyter_server/contents_service/v1"


class GpuGuard(GpuGuardSettings, ExtensionApp):
    """The Jupyter Server extension. Its name is the section of the settings."""

    name = "gpu_guard"
    _is_stopped = False

    def initialize_settings(self) -> None:
        """Hear of the server's kernels and files, and register the guard's events."""
        server = self._server
        if not server.gateway_config.gateway_enabled:
            hook_kernel_launches(server.kernel_manager, self._for_kernel, self.log)
        assert server.event_logger
        # A page's socket gets only the events that were registered when it opened.
        for schema in Path(__file__).with_name("events").glob("*.yaml"):
            server.event_logger.register_event_schema(schema)
        server.event_logger.add_listener(schema_id=_CONTENTS_EVENTS, listener=self._follow_file)

    def initialize_handlers(self) -> None:
        self.handlers.append((f"/{API_ROOT}/.*", GuardHandler, {"load": lambda: self._loaded}))

    async def _start_jupyter_server_extension(self, serverapp: ServerApp) -> None:
        settings = serverapp.web_app.settings
        # These belong to other extensions, which may load after this one.
        if terminals := settings.get("terminal_manager"):
            hook_terminal_launches(terminals, self._for_terminal, self.log)
        page_config = settings.setdefault("page_config_data", {})
        untracked = page_config.get("untracked_message_types", ())
        page_config["untracked_message_types"] = list(dict.fromkeys((*untracked, *MESSAGE_TYPES)))
        with suppress(Exception):  # The next import fails too, and is logged.
            await import_in_thread(".extension", __package__)
        if not self._is_stopped and self._loaded:
            self._loaded.start()

    async def stop_extension(self) -> None:
        self._is_stopped = True
        if extension := vars(self).get("_loaded"):
            await extension.stop()

    @cached_property
    def _loaded(self) -> Extension | None:
        """The rest of the extension. If it cannot be loaded, Jupyter goes on without."""
        try:
            from .extension import Extension

            return Extension(self._server, self, self.log)
        except Exception:
            self.log.exception("GPU Guard could not be loaded")
            return None

    @property
    def _server(self) -> ServerApp:
        assert self.serverapp
        return self.serverapp

    def _for_kernel(self, manager: Any, given: Mapping[str, str]) -> Mapping[str, str]:
        return self._loaded.for_kernel(manager, given) if self._loaded else given

    def _for_terminal(self, given: Mapping[str, str]) -> Mapping[str, str]:
        return self._loaded.guard.for_scripts(given) if self._loaded else given

    async def _follow_file(self, logger: object, schema_id: str, data: dict[str, str]) -> None:
        if data["action"] == "rename" and self._loaded:
            await self._loaded.follow_rename(data["source_path"], data["path"])
        elif data["action"] == "delete" and self._loaded:
            await self._loaded.guard.follow_file(data["path"], None)
