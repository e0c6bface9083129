"""A real Jupyter server in a process of its own, with directories of its own."""

import contextlib
import ipaddress
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import requests

from .client import Client
from .waiting import eventually

CONFIG = Path(__file__).with_name("config")
# Other installed extensions would only slow each start.
_UNRELATED = ("jupyterlab", "notebook", "notebook_shim", "jupyter_lsp")
# Jupyter picks its port a moment before it binds it, so parallel tests need separate addresses.
_ADDRESS = ipaddress.ip_address("127.128.0.0") + os.getpid()


def disable_other_extensions(config_directory):
    config_directory.mkdir(exist_ok=True)
    config = {"ServerApp": {"jpserver_extensions": dict.fromkeys(_UNRELATED, False)}}
    (config_directory / "jupyter_server_config.json").write_text(json.dumps(config))


def private_environment(home, simulator=None):
    """An environment in which Jupyter sees nothing of the user's or of another test's."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("JUPYTER", "JPY_", "VSCODE_"))
        # ipykernel leaves descriptor 2 alone when it sees this, unlike for users.
        and name != "PYTEST_CURRENT_TEST"
        and not (simulator and name.startswith("CUDA_"))
    }
    private = {
        "JUPYTER_CONFIG_DIR": str(home / "config"),
        "JUPYTER_CONFIG_PATH": str(CONFIG),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
        "IPYTHONDIR": str(home / "ipython"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SHELL": "/bin/sh",
    }
    return inherited | private | (simulator.environment() if simulator else {})


class Server(Client):
    """``simulator=None`` is the real machine. Servers with one ``home`` are one user's."""

    def __init__(self, home, simulator, *arguments, env=None, prefix=()):
        super().__init__(None, secrets.token_hex(16))
        self.home, self.simulator = Path(home), simulator
        self.root = self.home / "notebooks"
        self.root.mkdir(parents=True, exist_ok=True)
        self.env = private_environment(self.home, simulator) | (env or {})
        self._log_path = self.home / f"server-{self.token[:6]}.log"

        disable_other_extensions(self.home / "config")
        command = [*prefix, sys.executable, "-m", "jupyter_server", "--allow-root", "--no-browser"]
        command += [f"--ip={_ADDRESS}", "--port=0", f"--IdentityProvider.token={self.token}"]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *arguments],
                cwd=self.root,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self.url = eventually(self._announced_url, interval=0.1)
            eventually(self._answers, interval=0.03)
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def stop(self):
        self.close()
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()

    def _announced_url(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"The server exited:\n{self.log}")
        for path in (self.home / "runtime").glob("jpserver-*.json"):
            with contextlib.suppress(OSError, ValueError):
                if (info := json.loads(path.read_text()))["token"] == self.token:
                    return info["url"]
        return None

    def _answers(self):
        with contextlib.suppress(requests.ConnectionError):
            return self._http.get(f"{self.url}api", timeout=60).ok
        return False


class SharedServer(Server):
    """Serves one test after another. Its log and journal begin at the last ``reset``."""

    _logged = 0
    _journaled = ()

    @property
    def log(self):
        return super().log[self._logged :]

    def journal(self):
        return [entry for entry in super().journal() if entry not in self._journaled]

    def reset(self):
        """Undo what a test may do: kernels, terminals, files, choices, faults and occupants."""
        self.close()
        self.simulator.recover()
        self.simulator.vacate()
        self.end_kernels()
        for terminal in self.jupyter("GET", "terminals"):
            self.jupyter("DELETE", f"terminals/{terminal['name']}")
        eventually(self._is_empty)
        # A change waits for the writes before it, and reads the file again.
        self.request("PATCH", "preferences", {})
        (self.home / "data" / "gpu-guard" / "preferences.json").unlink(missing_ok=True)
        self.request("PATCH", "preferences", {})
        shutil.rmtree(self.home / "data" / "kernels", ignore_errors=True)
        for path in self.root.iterdir():
            path.unlink()
        self._logged, self._journaled = len(super().log), super().journal()

    def _is_empty(self):
        state = self.state()
        assert (state["status"], state["holders"]) == ("ok", []), state
        return not any(gpu["used_bytes"] for gpu in state["gpus"])
