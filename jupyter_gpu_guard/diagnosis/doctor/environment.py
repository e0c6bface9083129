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
    """An interpreter, with the variables and the import path that it runs with."""

    #: ``None`` for a program that is not Python.
    executable: str | None
    variables: Mapping[str, str]
    sys_path: Sequence[str]
    #: A running process in it, whose loaded libraries can be listed.
    pid: int | None = None
    #: Its user has chosen to give it no GPU.
    chose_cpu: bool = False
    #: Its own code has set ``CUDA_VISIBLE_DEVICES``, and the value if that came too late for CUDA.
    code_chose_gpus: bool = False
    ignored_variable: str | None = None

    @classmethod
    def current(cls) -> Environment:
        """Return this process's own environment."""
        return cls(sys.executable, dict(os.environ), tuple(sys.path))

    @classmethod
    def of_interpreter(
        cls, python: str, variables: Mapping[str, str], pid: int | None
    ) -> Environment:
        """Start ``python`` to ask for its import path. Raise ``ValueError`` if that fails."""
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
        """Return the environment that a process was started in, without asking it."""
        process = psutil.Process(pid)
        variables = process.environ()
        python = python or _interpreter_of(process, variables.get("PATH"))
        return (
            cls.of_interpreter(python, variables, pid) if python else cls(None, variables, (), pid)
        )

    @cached_property
    def packages(self) -> dict[str, Distribution]:
        """The packages by canonical name. As for an import, the first on the path wins."""
        found = reversed(list(distributions(path=list(self.sys_path))))
        parsed = ((dist.metadata, dist) for dist in found)  # Each access would parse it again.
        return {canonicalize_name(data["Name"]): dist for data, dist in parsed if "Name" in data}

    def find(self, relative: str) -> Path | None:
        """Return the first file or directory of this name on the import path."""
        paths = (Path(entry, relative) for entry in self.sys_path)
        return next(filter(os.path.exists, paths), None)

    def show(self, path: str | Path) -> str:
        """Return a path that can be pasted into a shell, and does not give away the home's name."""
        if shell.ON_WINDOWS:
            return shell.quote(str(path))
        for home in (self.variables.get("HOME"), Path("~").expanduser()):
            if home and Path(home).name and Path(path).is_relative_to(home):
                return f"~/{shlex.quote(Path(path).relative_to(home).as_posix())}"
        return shlex.quote(str(path))

    @property
    def python(self) -> str:
        """The interpreter's path, as a report shows it."""
        return self.show(self.executable) if self.executable else "not Python"

    def installer_of(self, package: str) -> str:
        """Return what installed a package, such as ``pip``, ``uv`` or ``conda``."""
        found = self.packages.get(package)
        return ((found and found.read_text("INSTALLER")) or "").strip()

    def pip(self, install: str, uninstall: Sequence[str] = ()) -> str:
        """Return the command that removes these packages, and then installs others."""
        needs_uv = "pip" not in self.packages and "uv" in map(self.installer_of, self.packages)
        if needs_uv:
            adding = f"uv pip install --python {self.python}"
            removing = f"uv pip uninstall --python {self.python}"
        else:
            pip = f"{shell.program(self.python)} -m pip"
            adding, removing = f"{pip} install", f"{pip} uninstall -y"
        if not uninstall:
            return f"{adding} {install}"
        return shell.in_order(f"{removing} {' '.join(uninstall)}", f"{adding} {install}")


def _interpreter_of(process: psutil.Process, search_path: str | None) -> str | None:
    """Return the Python that a process runs, or ``None`` for another kind of program.

    Another program must not be started just to be asked for its path.
    """
    executable = process.exe()
    if not Path(executable).name.lower().startswith("python"):
        return None
    # The executable has its links resolved, which leads out of a virtual environment.
    typed = process.cmdline()[0]
    launched = shutil.which(
        Path(process.cwd(), typed) if os.sep in typed else typed, path=search_path
    )
    return str(launched) if launched and Path(launched).samefile(executable) else executable
