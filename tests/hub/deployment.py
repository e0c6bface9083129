"""A real JupyterHub, started from the example's configuration, over two simulated nodes.

`python -m hub.deployment` runs one for the browser tests until its input is closed.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families
from support.client import Client
from support.waiting import eventually

from hub import stories
from hub.accounts import CAN_ADD_USERS, PublicPython, unix_user
from hub.reports import gpu, report
from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB

REPOSITORY = Path(__file__).parents[2]
NODES = {"node-1": [11 * GIB], "node-2": [24 * GIB, 24 * GIB]}
ROLES = {
    "owner": "node-1",
    "asker": "node-1",
    "bystander": "node-1",
    "remote": "node-2",
    "admin": "node-2",
}


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def xsrf_token(page):
    return re.search(r'data-xsrf="(.*?)"', page.text)[1]


class Hub:
    """Users go by their roles. ``names`` has their names, which are unique for Unix users."""

    def __init__(self, directory, names):
        self.directory = directory
        self.names = names
        self.nodes = {name: Simulator(directory / name, sizes) for name, sizes in NODES.items()}
        self.ports = dict(zip(("public", "proxy", "hub", "service"), free_ports(4), strict=True))
        self.url = f"http://127.0.0.1:{self.ports['public']}/prefix/"
        self.service_url = f"{self.url}services/gpu-guard/"
        self.tokens = {name: secrets.token_hex() for name in ("tests", "prometheus")}
        self.process = None

    @property
    def log(self):
        return (self.directory / "hub.log").read_text()

    def token_checks(self):
        """How often the Hub has been asked whose a token is."""
        return self.log.count("GET /prefix/hub/api/user ")

    def api(self, method, path, **body):
        response = requests.request(
            method, f"{self.url}hub/api/{path}", json=body or None, headers=self.auth("tests")
        )
        assert response.ok, response.text
        return response.json() if response.content else None

    def auth(self, who):
        """Headers with the token of a service, or with one that has all of a user's scopes."""
        if who not in self.tokens:
            self.tokens[who] = self.api("POST", f"users/{self.names[who]}/tokens")["token"]
        return {"Authorization": f"token {self.tokens[who]}"}

    def service(self, who, method, path, **options):
        return requests.request(method, self.service_url + path, headers=self.auth(who), **options)

    def log_in(self, role):
        """A browser's session, through the login form."""
        session = requests.Session()
        session.get(f"{self.url}hub/login")
        form = {"username": self.names[role], "password": "-", "_xsrf": session.cookies["_xsrf"]}
        session.post(f"{self.url}hub/login", form, allow_redirects=False).raise_for_status()
        return session

    def spawn(self, role, **options):
        """Begin to start a server, with other `args` or a `launcher` before its command."""
        self.api("POST", f"users/{self.names[role]}/server", **options)

    def server(self, role):
        eventually(lambda: self.server_model(role).get("ready"), timeout=90)
        self.auth(role)
        return Client(f"{self.url}user/{self.names[role]}/", self.tokens[role])

    def metric(self, name, role=None):
        """One of the service's metrics, or None when there is no such series."""
        response = self.service("prometheus", "GET", "metrics")
        assert response.ok
        labels = {"user": self.names[role]} if role else {}
        for family in text_string_to_metric_families(response.text):
            for sample in family.samples:
                if (sample.name, sample.labels) == (f"gpu_guard_hub_{name}", labels):
                    return sample.value
        return None

    def ask_without_server(self, role, uuid):
        """Ask the first holder of a GPU for it, with a made-up report."""
        news = self.service(role, "POST", "api/v1/report", json=report([gpu(uuid, 1)])).json()
        ask = {"neighbour": news["neighbours"][0]["id"], "gpus": [uuid]}
        assert self.service(role, "POST", "api/v1/requests", json=ask).ok

    def demand(self, role, uuid, relief):
        """Press a button on the admin's page."""
        browser, url = self.log_in("admin"), f"{self.service_url}admin"
        form = {"owner": self.names[role], "gpu": uuid, "relief": relief}
        return browser.post(url, form | {"_xsrf": xsrf_token(browser.get(url))})

    def server_model(self, role):
        return self.api("GET", f"users/{self.names[role]}")["servers"].get("", {})

    def service_process(self):
        return next(p for p in self.process.children() if "jupyter_gpu_guard" in p.cmdline())

    def is_up(self):
        assert self.process.poll() is None, self.log
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.service_url}metrics").status_code == 403
        return False


@contextmanager
def running_hub(*, unix_users=False, users=(), activity_interval=300):
    """``users`` are further names, besides the roles."""
    with ExitStack() as stack:
        # Not pytest's directory, which only its owner can enter.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpu-guard-hub-")))
        (directory / "home").mkdir()
        suffix = f"-{secrets.token_hex(3)}" if unix_users else ""
        hub = Hub(directory, {role: role + suffix for role in [*ROLES, *users]})
        environments = {node: sim.environment() for node, sim in hub.nodes.items()}
        python = sys.executable
        if unix_users:
            directory.chmod(0o755)
            public = PublicPython(directory / "python")
            python = str(public.executable)
            inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
            paths = [public.frameworks, *(public.expose(Path(path)) for path in inherited)]
            for environment in environments.values():
                environment["LD_LIBRARY_PATH"] += f"{os.pathsep}{public.library_path}"
                environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
            for name in hub.names.values():
                stack.enter_context(unix_user(name, directory / "home" / name))

        plan = {
            "example": str(REPOSITORY / "examples" / "jupyterhub_config.py"),
            "proxy": str(REPOSITORY / "node_modules" / ".bin" / "configurable-http-proxy"),
            "python": python,
            "unix_users": unix_users,
            "names": hub.names,
            "nodes": {hub.names[role]: ROLES.get(role, "node-1") for role in hub.names},
            "environments": environments,
            "ports": hub.ports,
            "tokens": hub.tokens,
            "activity_interval": activity_interval,
        }
        (directory / "plan.json").write_text(json.dumps(plan))
        shutil.copy(Path(__file__).with_name("jupyterhub_config.py"), directory)
        log = stack.enter_context((directory / "hub.log").open("w"))
        hub.process = psutil.Popen(
            [sys.executable, "-m", "jupyterhub"],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        stack.callback(_end_tree, hub.process)
        eventually(hub.is_up, timeout=90)
        try:
            yield hub
        except Exception:
            print(hub.log)
            raise


def _end_tree(process):
    with suppress(psutil.NoSuchProcess):
        process.suspend()  # Or the Hub would restart what is ended first.
        tree = [*process.children(recursive=True), process]
        for member in tree:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def serve_browser_tests():
    with running_hub(unix_users=CAN_ADD_USERS and "--one-account" not in sys.argv) as hub:
        roles = ("owner", "asker", "remote")
        for role in roles:
            hub.spawn(role)
        owner, asker, remote = map(hub.server, roles)
        remote.notebook("training.ipynb").start(stories.silent_training(3))
        tokens = {"owner": owner.token, "asker": asker.token}
        print(json.dumps({"url": hub.url, "names": hub.names, "tokens": tokens}), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    serve_browser_tests()
