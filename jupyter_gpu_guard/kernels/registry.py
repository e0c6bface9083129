"""Keeps our picture of the kernels in step with the server's."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from weakref import WeakKeyDictionary

import psutil
from jupyter_client.kernelspec import NoSuchKernel
from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from jupyter_core.utils import ensure_async
from jupyter_server.serverapp import ServerApp

from ..attribution.marks import LAUNCH_VARIABLE, new_mark
from ..attribution.owners import Root
from ..concurrency import Tasks
from ..model import GoneError, RefusedError
from ..preferences import Choices, Preferences
from .hooks import hook_kernel_launches, hook_terminal_launches
from .kernel import Kernel, shortest_names
from .launch import Event, Launch
from .link import MESSAGE_TYPES
from .terminals import Terminals

_REMEMBERED_LAUNCHES = 64
_LAUNCH_WAIT_SECONDS = 60


@dataclass(frozen=True)
class _Plan:
    """What a kernel's next process has been given."""

    mark: str
    inherited: Mapping[str, str]
    environment: Mapping[str, str]
    notebook: Path | None


class KernelRegistry:
    def __init__(self, server: ServerApp, preferences: Preferences, tasks: Tasks) -> None:
        self.kernels: dict[str, Kernel] = {}
        self.listeners: list[Callable[[Kernel, Launch, Event], None]] = []
        #: Gives the variables to add for a launch's id, choices and inherited environment.
        self.placement: Callable[[str, Choices, Mapping[str, str]], Mapping[str, str]] | None = None
        self.managers: Any = server.kernel_manager
        self._server = server
        self._preferences = preferences
        self._tasks = tasks
        self._plans: WeakKeyDictionary[Any, _Plan] = WeakKeyDictionary()
        self._ended: deque[Root] = deque(maxlen=_REMEMBERED_LAUNCHES)
        self._terminals: Terminals | None = None
        self._syncing = asyncio.Lock()
        self._through_gateway = server.gateway_config.gateway_enabled

        untracked = [*self.managers.untracked_message_types, *MESSAGE_TYPES]
        self.managers.untracked_message_types = untracked
        if not self._through_gateway:
            hook_kernel_launches(self.managers, self._prepare)

    def follow_terminals(self, manager: Any) -> None:
        hook_terminal_launches(manager)
        self._terminals = Terminals(manager, self._ended.append)

    def launches(self) -> Iterator[tuple[Kernel, Launch]]:
        return ((kernel, kernel.launch) for kernel in self.kernels.values() if kernel.launch)

    def roots(self) -> list[Root]:
        terminals = self._terminals.roots() if self._terminals else []
        return [*(launch.root for _, launch in self.launches()), *terminals, *self._ended]

    async def find(self, kernel_id: str) -> Kernel:
        await self.sync()
        if kernel_id not in self.kernels:
            raise GoneError("There is no such kernel.")
        return self.kernels[kernel_id]

    def launch_of(self, holder_id: str) -> Launch:
        for _, launch in self.launches():
            if launch.id == holder_id:
                return launch
        raise GoneError("That kernel has been restarted or shut down.")

    async def sync(self) -> None:
        async with self._syncing:
            sessions = await self._sessions()
            current = {
                key: self.managers.get_kernel(key) for key in self.managers.list_kernel_ids()
            }
            for key in self.kernels.keys() - current.keys():
                self._end(self.kernels.pop(key))
            for key, manager in current.items():
                kernel = self.kernels.get(key) or self.kernels.setdefault(key, Kernel(key, manager))
                self._follow_sessions(kernel, sessions.get(key, []))
            names = shortest_names({path for one in self.kernels.values() for path in one.paths})
            for kernel in self.kernels.values():
                kernel.names = tuple(names[path] for path in kernel.paths)
                if kernel.launch and kernel.launch.root.label != kernel.label:
                    kernel.launch.root = replace(kernel.launch.root, label=kernel.label)
                self._follow_process(kernel)

    async def follow_rename(self, source: str, target: str) -> None:
        """JupyterLab moves the sessions of open notebooks alone."""
        manager = self._server.session_manager
        for session in await ensure_async(manager.list_sessions()):
            path = PurePosixPath(session["path"])
            if session["type"] == "notebook" and path.is_relative_to(source):
                moved = target / path.relative_to(source)
                await manager.update_session(session["id"], path=str(moved), name=moved.name)
        await self.sync()

    def copy_choices(self, kernel: Kernel, api_path: str) -> None:
        """Give a copy of its notebook the same choices, and its kernel too if it has started."""
        notebook = self.notebook_at(api_path)
        if kernel.choices != Choices():
            self._preferences.change_notebook(notebook, vars(kernel.choices))
            for other in [one for one in self.kernels.values() if one.notebook == notebook]:
                self._adopt(other, notebook)

    def change_choices(self, kernel: Kernel, changes: Mapping[str, Any]) -> None:
        if kernel.notebook and changes:
            self._preferences.change_notebook(kernel.notebook, changes)
        kernel.choices = replace(kernel.choices, **changes)

    def close(self) -> None:
        for kernel in self.kernels.values():
            self._end(kernel)

    def notebook_at(self, api_path: str) -> Path:
        return Path(self._server.root_dir, api_path.lstrip("/"))

    def _prepare(self, manager: Any, given: Mapping[str, str]) -> Mapping[str, str]:
        """Runs just before each launch, which it may neither delay nor break."""
        try:
            kernel = self.kernels.get(manager.kernel_id)
            if kernel and kernel.launch:
                kernel.launch.returncode = _exit_status(manager)
                self._end(kernel)
            # The session is saved only after the launch, but its name is already here.
            name = given.get("JPY_SESSION_NAME", "")
            notebook = Path(self._server.root_dir, name) if name.endswith(".ipynb") else None
            choices = self._preferences.of_notebook(notebook) if notebook else Choices()

            mark, spec = new_mark("kernel"), manager.kernel_spec
            inherited, added = {**given, **spec.env}, {LAUNCH_VARIABLE: mark}
            if self.placement and _starts_here(manager):
                added |= self.placement(mark, kernel.choices if kernel else choices, inherited)
            self._plans[manager] = _Plan(mark, inherited, {**given, **added, **spec.env}, notebook)
            self._tasks.start(self._await_launch(manager))
        except NoSuchKernel:
            return given  # The launch itself reports that.
        except Exception:
            self._server.log.exception("GPU Guard could not prepare a kernel's environment")
            return given
        return {**given, **added}

    async def _await_launch(self, manager: Any) -> None:
        deadline = time.monotonic() + _LAUNCH_WAIT_SECONDS
        while manager in self._plans and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
            if manager.has_kernel:
                await self.sync()

    async def _sessions(self) -> dict[str, list[dict[str, Any]]]:
        by_kernel: dict[str, list[dict[str, Any]]] = {}
        if self.managers.list_kernel_ids():
            for session in await ensure_async(self._server.session_manager.list_sessions()):
                by_kernel.setdefault(session["kernel"]["id"], []).append(session)
        return by_kernel

    def _follow_sessions(self, kernel: Kernel, sessions: list[dict[str, Any]]) -> None:
        kernel.connections = sessions[0]["kernel"].get("connections", 0) if sessions else 0
        documents = [session for session in sessions if session["type"] != "console"]
        kernel.is_console = bool(sessions and not documents)
        kernel.console_name = sessions[0]["name"] if kernel.is_console else ""
        paths = tuple(session["path"] for session in documents or sessions)
        if paths != kernel.paths:
            kernel.paths = paths
            if documents:
                self._adopt(kernel, self.notebook_at(paths[0]))

    def _adopt(self, kernel: Kernel, notebook: Path) -> None:
        """Take up a notebook's stored choices, or carry the kernel's own over to it."""
        kernel.notebook = notebook
        if (stored := self._preferences.of_notebook(notebook)) != Choices():
            if kernel.choices == Choices():
                kernel.choices = stored
                if kernel.launch:
                    self._notify(kernel, kernel.launch, "notebook_found")
        elif kernel.choices != Choices():
            with suppress(RefusedError):
                self._preferences.change_notebook(notebook, vars(kernel.choices))

    def _follow_process(self, kernel: Kernel) -> None:
        provisioner = kernel.manager.provisioner
        if not isinstance(provisioner, LocalProvisioner):
            # Any PID that another provisioner has may be one on another machine.
            kernel.remote = provisioner is not None or self._through_gateway
            if kernel.remote:
                self._plans.pop(kernel.manager, None)
            return
        pid = provisioner.pid
        if kernel.launch and kernel.launch.root.pid != pid:
            self._end(kernel)
        if kernel.launch or pid is None or not provisioner.has_process:
            return
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            started = process.create_time()
            if not any((root.pid, root.started) == (pid, started) for root in self._ended):
                self._begin(kernel, process)

    def _begin(self, kernel: Kernel, process: psutil.Process) -> None:
        plan = self._plans.pop(kernel.manager, None)
        if plan is None:  # Started in some way that passes our hook by.
            environment = process.environ()
            plan = _Plan(new_mark("kernel"), environment, environment, None)
        root = Root(
            plan.mark, "kernel", kernel.label, process.pid, process.create_time(), name=kernel.id
        )
        if plan.notebook and kernel.notebook is None:
            self._adopt(kernel, plan.notebook)
        kernel.launch = Launch(
            root, plan.inherited, plan.environment, lambda *event: self._notify(kernel, *event)
        )
        self._notify(kernel, kernel.launch, "launched")

    def _end(self, kernel: Kernel) -> None:
        if launch := kernel.launch:
            kernel.launch = None
            launch.close()
            self._ended.append(replace(launch.root, ended=time.time()))
            self._notify(kernel, launch, "ended")

    def _notify(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        for listener in self.listeners:
            try:
                listener(kernel, launch, event)
            except Exception:
                self._server.log.exception("GPU Guard could not follow a kernel's event %s", event)


def _exit_status(manager: Any) -> int | None:
    process = getattr(manager.provisioner, "process", None)
    return process.poll() if process else None


def _starts_here(manager: Any) -> bool:
    if manager.provisioner is not None:
        return isinstance(manager.provisioner, LocalProvisioner)
    provisioner = manager.kernel_spec.metadata.get("kernel_provisioner", {})
    return bool(provisioner.get("provisioner_name", "local-provisioner") == "local-provisioner")
