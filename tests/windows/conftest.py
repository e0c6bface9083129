"""These tests run on Windows' Python, which scripts/test-windows starts under Wine."""

import contextlib
import sys

import pytest
import websocket
from support.server import SharedServer
from support.terminal import Terminal

from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]

if sys.platform == "win32":
    websocket.DEFAULT_SOCKET_OPTION.clear()  # Wine 8 refuses its options for keep-alive.


@pytest.fixture(scope="session")
def only_server(tmp_path_factory):
    """A server with an 11 GiB card whose driver gives no sizes by process."""
    home = tmp_path_factory.mktemp("user") / "home"
    with SharedServer(home, Simulator(home / "simulator", [11 * GIB], wddm=True)) as server:
        yield server


@pytest.fixture
def server(only_server):
    yield only_server
    print(log := only_server.log)
    only_server.reset()
    assert "Traceback" not in log


@pytest.fixture
def cli(server):
    with contextlib.ExitStack() as cleanup:
        yield Terminal(server.home.parent, server.simulator, cleanup)
