"""The Python environment under examination, which need not be our own."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path

import psutil
from packaging.utils import canonicalize_name

from .. import shell

# Python's first entry is the working directory, whose json.py must not be imported.
_PRINT_SYS_PATH = "import sys; del sys.path[0]; import json; print(json.dumps(sys.path))"
_START_SECONDS = 20


@dataclass(frozen=True)
class Environment:
    #: ``None`` for a program that is not Python.
    executable: str | None
    variables: Mapping[str, str]
    sys_path: Sequence[str]
    #: A running process in it, whose loaded libraries can be listed.
    pid: int | None = None
    #: Its user has chosen to give it no GPU.
    chose_cpu: bool = False

    @classmethod
    def current(cls) -> Environment:
        return cls(sys.executable, dict(os.environ), tuple(sys.path))

    @classmethod
    def of_interpreter(
        cls, python: str, variables: Mapping[str, str], pid: int | None
    ) -> Environment:
        """Start ``python`` to ask for its path. ``ValueError`` if it gives none."""
        try:
            answer = subprocess.check_output(
                [python, "-c", _PRINT_SYS_PATH],
                env=variables,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_START_SECONDS,
            )
            return cls(python, variables, json.loads(answer.strip().rpartition(b"\n")[2]), pid)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise ValueError(f"{python} does not run as a Python interpreter.") from error

    @classmethod
    def of_process(cls, pid: int, python: str | None = None) -> Environment:
        """As it was started. It need not answer."""
        process = psutil.Process(pid)
        variables = process.environ()
        python = python or _interpreter_of(process, variables.get("PATH"))
        return (
            cls.of_interpreter(python, variables, pid) if python else cls(None, variables, (), pid)
        )

    @cached_property
    def packages(self) -> dict[str, Distribution]:
        """By canonical name. Of two with one name, the first on the path, as for an import."""
        found = reversed(list(distributions(path=list(self.sys_path))))
        return {canonicalize_name(one.name): one for one in found if "Name" in one.metadata}

    def find(self, relative: str) -> Path | None:
        paths = (Path(entry, relative) for entry in self.sys_path)
        return next(filter(os.path.exists, paths), None)

    def show(self, path: str | Path) -> str:
        """A path that can be pasted into a shell, and that does not give away the home's name."""
        if shell.ON_WINDOWS:
            return shell.quote(str(path))
        for home in (self.variables.get("HOME"), Path("~").expanduser()):
            if home and Path(home).name and Path(path).is_relative_to(home):
                return f"~/{shlex.quote(Path(path).relative_to(home).as_posix())}"
        return shlex.quote(str(path))

    @property
    def python(self) -> str:
        return self.show(self.executable) if self.executable else "not Python"

    def installer_of(self, package: str) -> str:
        found = self.packages.get(package)
        return ((found and found.read_text("INSTALLER")) or "").strip()

    def pip(self, install: str, uninstall: Sequence[str] = ()) -> str:
        """uv makes environments that have no pip."""
        if "pip" not in self.packages and "uv" in map(self.installer_of, self.packages):
            adding, removing = (
                f"uv pip {verb} --python {self.python}" for verb in ("install", "uninstall")
            )
        else:
            adding, removing = (
                f"{shell.program(self.python)} -m pip {verb}"
                for verb in ("install", "uninstall -y")
            )
        command = f"{adding} {install}"
        return (
            shell.in_order(f"{removing} {' '.join(uninstall)}", command) if uninstall else command
        )


def _interpreter_of(process: psutil.Process, search_path: str | None) -> str | None:
    """``None`` for another kind of program, which must not be started to be asked."""
    executable = process.exe()
    if not Path(executable).name.lower().startswith("python"):
        return None
    # The executable has its links resolved, which leads out of a virtual environment.
    typed = process.cmdline()[0]
    launched = shutil.which(
        Path(process.cwd(), typed) if os.sep in typed else typed, path=search_path
    )
    return str(launched) if launched and Path(launched).samefile(executable) else executable
