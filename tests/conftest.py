import contextlib
import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.kernel import QUICK_START
from support.parking import store_proof
from support.server import Server, SharedServer
from support.terminal import Terminal

from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and so would each process that the tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Here and not in `support`, because the benchmarks must measure a server as users have it.
_paths = [*QUICK_START, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(_paths)))

# Only a simulated machine gets these, since on a real GPU they would hide the real frameworks.
Simulator.frameworks += (Path(__file__).parent / "support" / "frameworks",)

#: The directories whose files are longest, or mostly wait. Run last, they would leave a core idle.
_RUN_FIRST = ("turns", "hub", "outside", "parking", "gpu", "cli", "idle", "scheduler", "machines")


def _place_in_run(item):
    directory = item.path.relative_to(Path(__file__).parent).parts[0]
    return (*_RUN_FIRST, directory).index(directory)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.pluginmanager.has_plugin("randomly"):
        items.sort(key=_place_in_run)
    for item in items:
        # One worker runs a whole file, or all the files that name one group, so they share set-up.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks JupyterHub, Schemathesis and the rest.


@pytest.fixture
def simulator(tmp_path):
    return Simulator(tmp_path / "simulator", gpu_bytes=[11 * GIB])


@pytest.fixture
def start_server(tmp_path):
    """Start servers that belong to one user, and print their logs for a failing test."""
    with contextlib.ExitStack() as stack:

        def start(simulator, *arguments, **options):
            server = stack.enter_context(
                Server(tmp_path / "home", simulator, *arguments, **options)
            )
            stack.callback(lambda: print(server.log))
            return server

        yield start


@pytest.fixture
def server(start_server, simulator):
    return start_server(simulator)


@pytest.fixture
def cli(tmp_path, simulator):
    with contextlib.ExitStack() as cleanup:
        yield Terminal(tmp_path, simulator, cleanup)


@pytest.fixture(scope="session")
def spare_servers():
    """The shared servers that no test is using, by their number of GPUs and their arguments."""
    servers = {}
    yield servers
    for server in servers.values():
        server.stop()


@pytest.fixture
def share_server(spare_servers, tmp_path_factory):
    """Borrow a server with GPUs of 11 GiB and a parking proof, which other tests get afterwards."""
    with contextlib.ExitStack() as stack:

        def give_back(key, server):
            print(server.log)
            try:
                server.reset()
            except BaseException:
                server.stop()
                raise
            spare_servers[key] = server

        def share(*arguments, gpus=1):
            key = (gpus, *arguments)
            if not (server := spare_servers.pop(key, None)):
                home = tmp_path_factory.mktemp("shared")
                store_proof(home)
                simulator = Simulator(home / "simulator", gpu_bytes=[11 * GIB] * gpus)
                server = SharedServer(home, simulator, *arguments)
                server.state()  # So that its first test finds it as the later ones do.
            stack.callback(give_back, key, server)
            return server

        yield share


@pytest.fixture
def share_server_and_cli(share_server, tmp_path):
    """Borrow a server as ``share_server`` does, with a terminal of its user's."""
    with contextlib.ExitStack() as cleanup:

        def share(*arguments):
            server = share_server(*arguments)
            return server, Terminal(tmp_path, server.simulator, cleanup, server.home)

        yield share
