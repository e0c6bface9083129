"""A Jupyter server's kernels and terminals, as the source for its guard."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath
from string import Template
from typing import Any
from weakref import WeakKeyDictionary

from jupyter_client.kernelspec import NoSuchKernel
from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from jupyter_core.utils import ensure_async
from jupyter_server.serverapp import ServerApp

from ..agent.protocol import MESSAGE_TYPES
from ..attribution.marks import LAUNCH_VARIABLE, new_mark
from ..attribution.owners import Root
from ..guard import Guard
from ..kernels.source import Listing, Origin
from .terminals import Terminals

_LAUNCH_WAIT_SECONDS = 60


class ServerKernels:
    """The ``KernelSource`` of a guard that runs in a Jupyter server."""

    def __init__(self, server: ServerApp) -> None:
        self._server = server
        self._managers: Any = server.kernel_manager
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._terminals = Terminals()
        self._through_gateway = server.gateway_config.gateway_enabled
        untracked = [*self._managers.untracked_message_types, *MESSAGE_TYPES]
        self._managers.untracked_message_types = untracked

    def prepare_launch(
        self, guard: Guard, manager: Any, given: Mapping[str, str]
    ) -> Mapping[str, str]:
        """Return the environment for a launch, which this may not delay."""
        process = getattr(manager.provisioner, "process", None)
        guard.end_launch(manager.kernel_id, process.poll() if process else None)
        # The session is saved only after the launch, but its name is already here.
        name = given.get("JPY_SESSION_NAME", "")
        notebook = Path(self._server.root_dir, name) if name.endswith(".ipynb") else None
        try:
            written = manager.kernel_spec.env.items()
        except NoSuchKernel:
            return given  # The launch itself reports that.
        own = {name: Template(value).safe_substitute(given) for name, value in written}
        mark = new_mark("kernel")
        added, origin = {LAUNCH_VARIABLE: mark}, Origin(mark, {**given, **own}, {}, notebook)
        if _starts_here(manager):
            given = guard.for_scripts(given)
            added |= guard.variables_for_launch(manager.kernel_id, origin)
            guard.tasks.start(_await_launch(guard, manager, mark))
        self._origins[manager] = replace(origin, environment={**given, **added, **own})
        return {**given, **added}

    async def follow_rename(self, source: str, target: str) -> None:
        """Move the sessions under a renamed path. JupyterLab moves only open notebooks'."""
        for session in await self._sessions():
            path = PurePosixPath(session["path"])
            if session["type"] == "notebook" and path.is_relative_to(source):
                moved = target / path.relative_to(source)
                await self._server.session_manager.update_session(
                    session["id"], path=str(moved), name=moved.name
                )

    def notebook_at(self, api_path: str) -> Path:
        return Path(self._server.root_dir, api_path.lstrip("/"))

    async def listings(self) -> Sequence[Listing]:
        sessions: dict[str, list[dict[str, Any]]] = {}
        if self._managers.list_kernel_ids():
            for session in await self._sessions():
                sessions.setdefault(session["kernel"]["id"], []).append(session)
        return [self._list(key, sessions.get(key, [])) for key in self._managers.list_kernel_ids()]

    def terminals(self) -> Sequence[Root]:
        manager = self._server.web_app.settings.get("terminal_manager")
        return self._terminals.roots(manager) if manager else ()

    async def restart(self, kernel_id: str) -> None:
        ready = await ensure_async(self._managers.restart_kernel(kernel_id))
        if inspect.isawaitable(ready):
            await ready

    async def shut_down(self, kernel_id: str) -> None:
        sessions = await self._sessions()
        if session := next((s for s in sessions if s["kernel"]["id"] == kernel_id), None):
            await ensure_async(self._server.session_manager.delete_session(session["id"]))
        else:
            await ensure_async(self._managers.shutdown_kernel(kernel_id))

    def note_activity(self, kernel_id: str | None) -> None:
        """Tell the idle cullers that the server, and perhaps a kernel, is in use."""
        # The server counts every setting whose name ends like this.
        now = self._server.web_app.settings["gpu_guard_last_activity"] = datetime.now(timezone.utc)
        if kernel_id in self._managers:
            self._managers.get_kernel(kernel_id).last_activity = now

    async def _sessions(self) -> list[dict[str, Any]]:
        return list(await ensure_async(self._server.session_manager.list_sessions()))

    def _list(self, kernel_id: str, sessions: list[dict[str, Any]]) -> Listing:
        manager = self._managers.get_kernel(kernel_id)
        documents = [session for session in sessions if session["type"] != "console"]
        is_console = bool(sessions) and not documents
        listing = Listing(
            kernel_id,
            paths=tuple(session["path"] for session in documents or sessions),
            console_name=(sessions[0]["name"] or "") if is_console else None,
            connections=sessions[0]["kernel"].get("connections", 0) if sessions else 0,
            busy=getattr(manager, "execution_state", None) == "busy",
        )
        provisioner = manager.provisioner
        if not isinstance(provisioner, LocalProvisioner):
            # Any PID that another provisioner has may be one on another machine.
            return replace(listing, remote=provisioner is not None or self._through_gateway)
        return replace(
            listing,
            pid=provisioner.pid if provisioner.has_process else None,
            origin=self._origins.get(manager),
            connection_file=manager.connection_file,
            connection=manager.get_connection_info(),
            is_python=manager.kernel_spec.language.lower() == "python",
        )


async def _await_launch(guard: Guard, manager: Any, mark: str) -> None:
    """Have the registry find a new kernel as soon as its process exists."""
    registry, deadline = guard.registry, time.monotonic() + _LAUNCH_WAIT_SECONDS
    while time.monotonic() < deadline and all(root.id != mark for root in registry.roots()):
        await asyncio.sleep(0.05)
        if manager.has_kernel:
            await registry.sync()


def _starts_here(manager: Any) -> bool:
    """Return whether the manager's kernel will be a process on this machine."""
    if manager.provisioner is not None:
        return isinstance(manager.provisioner, LocalProvisioner)
    provisioner = manager.kernel_spec.metadata.get("kernel_provisioner", {})
    return bool(provisioner.get("provisioner_name", "local-provisioner") == "local-provisioner")
