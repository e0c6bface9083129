"""The machine's processes, each looked up once."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from ..identity import start_of
from .marks import LAUNCH_VARIABLE
from .programs import Program, identify

HUB_USER_VARIABLE = "JUPYTERHUB_USER"
_KEPT_VARIABLES = (
    LAUNCH_VARIABLE,
    HUB_USER_VARIABLE,
    "JPY_SESSION_NAME",
    "JPY_PARENT_PID",
    "VSCODE_PID",
    "VSCODE_CWD",
    "SPYDER_ARGS",
)
# After a longer pause between scans, a PID that is still listed may be another process.
_TRUSTED_GAP_SECONDS = 30


@dataclass(eq=False)
class Process:
    """One process. Two records are equal only if they are the same record."""

    pid: int
    #: As ``identity.start_of`` gives it.
    started: float
    program: Program
    #: ``None`` for the account that runs us.
    other_account: str | None = None
    #: Its parent when first seen, which may have exited since.
    parent: Process | None = None
    session: int | None = None
    #: The few variables that tell where it came from.
    environment: Mapping[str, str] = field(default_factory=dict)
    alive: bool = True

    @property
    def key(self) -> str:
        """A name that tells this process from any other that has had or will have its PID."""
        return f"{self.pid}-{round(self.started * 100):x}"

    @cached_property
    def ancestors(self) -> tuple[Process, ...]:
        return (self.parent, *self.parent.ancestors) if self.parent else ()

    def lineage(self) -> tuple[Process, ...]:
        """Return this process and its ancestors, nearest first."""
        return (self, *self.ancestors)

    @cached_property
    def unverified_handle(self) -> psutil.Process:
        """A cheap handle for reading.

        The PID may be another process's by now, so never signal it.
        """
        return psutil.Process(self.pid)

    def handle(self) -> psutil.Process | None:
        """Return a handle, if the PID is still this process and it has not exited."""
        with suppress(psutil.Error):
            handle = psutil.Process(self.pid)
            return handle if start_of(self.pid) == self.started else None
        return None


class ProcessTable:
    """Every process that can be seen."""

    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        #: Those that have come, gone or been described again. The reader clears it.
        self.changed: set[Process] = set()
        self._scanned_at = time.monotonic()
        self._pids: set[int] = set()
        self._account = _account(psutil.Process())

    def scan(self) -> None:
        """Add the processes that have started, and forget those that have exited."""
        now = time.monotonic()
        if now - self._scanned_at > _TRUSTED_GAP_SECONDS:
            for pid in list(self.processes):
                self.verify(pid)
        self._scanned_at = now
        pids = set(psutil.pids())
        for pid in self.processes.keys() - pids:
            self._forget(pid)
        for pid in pids - self._pids:
            self._find(pid)
        self._pids = pids

    def verify(self, listed_id: int) -> Process | None:
        """Return the process that has this PID or thread id now."""
        pid = listed_id if listed_id in self._pids else _thread_group(listed_id)
        if (known := self.processes.get(pid)) and not known.handle():
            self._forget(pid)
        return self._find(pid)

    def describe_again(self, process: Process) -> None:
        """Read a process's command line again, in case of an ``exec`` or a new title."""
        with suppress(psutil.Error):
            process.program, environment = _describe(
                psutil.Process(process.pid), process.other_account is None
            )
            process.environment = {**process.environment, **environment}
            self.changed.add(process)

    def _forget(self, pid: int) -> None:
        process = self.processes.pop(pid)
        process.alive = False
        self.changed.add(process)

    def _find(self, pid: int, below: tuple[int, ...] = ()) -> Process | None:
        if pid in self.processes or pid <= 0:
            return self.processes.get(pid)
        try:
            handle = psutil.Process(pid)
            with handle.oneshot():
                if (started := start_of(pid)) is None:
                    return None
                own = _account(handle) == self._account
                program, environment = _describe(handle, own)
                process = Process(
                    pid,
                    started,
                    program,
                    other_account=None if own else _username(handle),
                    session=_session(pid),
                    environment=environment,
                )
                parent_pid = handle.ppid()
        except (psutil.Error, OSError):
            return None
        # Windows goes on naming a dead parent, whose PID a younger process may have taken.
        parent = None if parent_pid in (pid, *below) else self._find(parent_pid, (pid, *below))
        if parent and parent.started <= process.started:
            process.parent = parent
        self.processes[pid] = process
        self.changed.add(process)
        return process


def _describe(handle: psutil.Process, own: bool) -> tuple[Program, dict[str, str]]:
    """Return a process's program and the variables that we keep.

    Another account's command line and environment are not read, even as root.
    """
    argv: list[str] = []
    environment: dict[str, str] = {}
    if own:
        with suppress(psutil.AccessDenied):
            argv, environment = handle.cmdline(), handle.environ()
    kept = {name: environment[name] for name in _KEPT_VARIABLES if name in environment}
    return identify(handle.name(), argv), kept


def _account(handle: psutil.Process) -> int | str:
    if sys.platform == "win32":
        return _username(handle)
    return handle.uids().real


def _session(pid: int) -> int | None:
    if sys.platform == "win32":
        return None
    return os.getsid(pid)


def _username(handle: psutil.Process) -> str:
    try:
        return handle.username()
    except psutil.AccessDenied:
        return "system"


def _thread_group(thread_id: int) -> int:
    """Return the PID that a thread belongs to. Some drivers list the thread that opened them."""
    with suppress(OSError):
        status = Path(f"/proc/{thread_id}/status").read_bytes()
        if match := re.search(rb"^Tgid:\s*(\d+)", status, re.M):
            return int(match[1])
    return thread_id


def open_files(pid: int) -> Iterator[Path]:
    """Yield what a process's descriptors lead to. It raises ``OSError`` if /proc does not say."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # It has been closed meanwhile.
            yield descriptor.readlink()
