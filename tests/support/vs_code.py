"""A kernel that is started and used as VS Code does it: with no server and no kernel manager."""

import subprocess
import sys
import uuid
from pathlib import Path

from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from .notebook import Cell, Notebook


class VsCode(Notebook):
    def __init__(self, path, environment):
        super().__init__(None, None)
        file = Path(path).with_name(f"kernel-v3{uuid.uuid4().hex}.json")
        address = {"transport": "ipc", "ip": str(file.with_name(file.stem[-6:]))}
        if sys.platform == "win32":
            address = {"transport": "tcp", "ip": "127.0.0.1"}
        write_connection_file(str(file), key=uuid.uuid4().hex.encode(), **address)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "ipykernel_launcher", f"--f={file}"],
            env=environment | {"VSCODE_PID": "1"},
            cwd=file.parent,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.pid = self.process.pid
        self._kernel = BlockingKernelClient(connection_file=str(file))
        self._kernel.load_connection_file()
        self._kernel.start_channels(hb=False)
        self._kernel.wait_for_ready(60)
        self._kernel.execute(f"__vsc_ipynb_file__ = {str(path)!r}", silent=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._kernel.stop_channels()
        self.process.kill()
        self.process.wait()

    def start(self, code):
        cell = Cell(self._kernel.execute(code))
        self._cells[cell.id] = cell
        return cell

    def wait(self, cell, until=lambda cell: cell.idle):
        while not until(cell):
            self._receive(self._kernel.get_iopub_msg(timeout=60))
        cell.status = "error" if cell.error else "ok"
        return cell

    def has(self, module):
        """Whether that module of the agent is in."""
        return self.value(f"'_gpu_guard_agent.{module}' in __import__('sys').modules")
