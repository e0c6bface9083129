"""Compiles the native part, where that is possible. Everything else works without it."""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

AGENT = Path("jupyter_gpu_guard/agent")
# PyTorch's exceptions pass through its frames.
FLAGS = ("-O2", "-Wall", "-shared", "-fPIC", "-fexceptions", "-pthread", "-Wl,-Bsymbolic")


class NativePart(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = AGENT / "wait_for_room.so"
        Path(self.root, library).unlink(missing_ok=True)
        if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
            return
        compiler = shlex.split(os.environ.get("CC") or "cc")
        sources = sorted(str(AGENT / path.name) for path in Path(self.root, AGENT).glob("*.c"))
        try:
            command = [*compiler, *FLAGS, "-o", str(library), *sources, "-ldl"]
            subprocess.run(command, cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Allocations will not wait for room: {error}")
            return
        build_data["artifacts"].append(str(library))
        # It uses nothing of Python's, so one build serves every interpreter.
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        build_data["pure_python"] = False
