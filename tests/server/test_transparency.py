"""The same ordinary cells, with and without the extension, on each generation of ipykernel."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import websocket
from machines.story import install_kernel
from support.cells import CONTEXT, hold
from support.kernel import python_with, with_debugger
from support.parking import store_proof
from support.server import Server

from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB

#: Where the extension gets to look at the kernel, release it, and park it.
VISIT = object()
CELLS = [
    "import asyncio, gc, inspect, os, signal, subprocess, sys, threading, time, warnings",
    f"saved = os.dup(2); os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n{hold(1, 1)}\n"
    "os.dup2(saved, 2)",
    "print('out'); print('err', file=sys.stderr); warnings.warn('careful'); 6 * 7",
    "def fail(reason): raise ValueError(reason)\nfail('no')",
    "this is not Python",
    "class Noisy:\n    def __repr__(self): print('repr'); return 'noisy'\nnoisy = Noisy()",
    VISIT,
    "_, Out, len(In), repr(sys.last_value)",
    "sorted(name for name in globals() if not name.startswith('_i'))",
    "await asyncio.sleep(0); model.item()",
    "[frame.function for frame in inspect.stack()]",
    "sorted(thread.name for thread in threading.enumerate() if 'Thread-' not in thread.name)",
    "gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), sys.gettrace()",
    "[str(signal.getsignal(number)) for number in (signal.SIGCHLD, signal.SIGALRM)]",
    "subprocess.run('echo child', shell=True, capture_output=True).stdout",
    "if not os.fork(): os._exit(3)\nstatuses = []\nwhile True: statuses.append(os.wait()[1])",
    "statuses",
    "%who_ls Noisy",
    "%config Completer.use_jedi = False",  # Jedi would take seconds over the completion.
    "!echo shell",
    "os.kill(os.getpid(), signal.SIGINT); time.sleep(60)",
    "log = open('log-%d' % os.getpid(), 'w+'); os.dup2(log.fileno(), 2);",
    VISIT,
    "os.write(2, b'logged'); log.seek(0); log.read()",
]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One with the extension and one without, each on a machine of its own."""

    def start(argument):
        home = tmp_path_factory.mktemp("home")
        simulator = Simulator(home / "simulator")
        store_proof(home)
        return Server(home, simulator, argument, env=with_debugger(simulator.environment()))

    without = "--ServerApp.jpserver_extensions=jupyter_gpu_guard=False"
    with start("--GpuGuard.allow_park=True") as guarded, start(without) as plain:
        assert plain.request("GET", "state").status_code == 404
        yield guarded, plain


def transcript(server, version, visit):
    python = sys.executable if version == "7" else python_with(f"ipykernel{version}")
    install_kernel(server, version, [python, "-m", "ipykernel_launcher"])
    notebook = server.notebook(f"{version}.ipynb", kernel_name=version)
    assert notebook.value("__import__('ipykernel').version_info[0]") == int(version)
    seen = []
    for code in CELLS:
        if code is VISIT:
            visit()
            continue
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        seen.append(notebook.wait(notebook.send("execute_request", content)))
    completion = notebook.send("complete_request", {"code": "noi", "cursor_pos": 3})
    seen.append(notebook.wait(completion))
    notebook.shut_down()
    return [
        (cell.status, cell.execution_count, cell.result, cell.error, *map(unnumbered, streams))
        for cell in seen
        for streams in [(cell.stdout, cell.stderr)]
    ]


def unnumbered(text):
    """A warning names the cell's temporary file, which differs from run to run."""
    return re.sub(r"\d+|-[0-9a-f]{12}", "#", text)


OLD = [("5", False), ("6", False), ("6", True)]


@pytest.mark.parametrize(
    ("version", "turns"),
    [("7", False), ("7", True), *(pytest.param(*old, marks=pytest.mark.compat) for old in OLD)],
)
def test_a_kernel_behaves_as_it_does_without_the_extension(servers, version, turns):
    guarded, plain = servers
    guarded.request("PATCH", "preferences", {"take_turns": turns, "grow_on_demand": False})
    label = f"{version}.ipynb"

    def visit_supported():
        holder = guarded.holder(label, lambda holder: "park" in holder["actions"])
        assert guarded.get(f"holders/{holder['id']}")["variables"][0]["name"] == "model"
        guarded.do(holder, "release")
        assert guarded.do(holder, "park", method="driver")["freed_bytes"] == GIB + CONTEXT
        guarded.do(holder, "resume")

    def visit_unsupported():
        holder = guarded.holder(label, lambda holder: holder["note"], state="idle")
        missing = "Release, Drop and Park need ipykernel 6 or newer, not 5."
        assert (holder["bytes"], holder["actions"]) == (2 * GIB + CONTEXT, ["restart", "shutdown"])
        assert holder["note"].startswith(missing)
        assert missing in guarded.act(holder, "release").json()["message"]
        (part,) = guarded.get(f"holders/{holder['id']}")["parts"]
        assert (part["bytes"], part["reference"]) == (holder["bytes"], "unsearched")

    with ThreadPoolExecutor() as pool:
        expected = pool.submit(transcript, plain, version, lambda: None)
        seen = transcript(
            guarded, version, visit_unsupported if version == "5" else visit_supported
        )

    assert seen == expected.result()
    assert [cell[0] for cell in seen].count("error") == 4


def test_kernels_and_terminals_start_though_the_guard_cannot_be_loaded(
    start_server, simulator, tmp_path
):
    (tmp_path / "msgspec.py").write_text("raise ImportError('a broken install')")
    paths = os.pathsep.join([str(tmp_path), simulator.environment()["PYTHONPATH"]])
    server = start_server(simulator, env={"PYTHONPATH": paths})

    assert server.notebook("A.ipynb").value("1 + 1") == 2
    assert server.jupyter("POST", "terminals")["name"] == "1"
    assert server.request("GET", "state").status_code == 404
    assert server.log.count("ImportError: a broken install") == 1


def test_a_page_that_connects_before_the_guard_is_loaded_gets_its_events(
    start_server, simulator, tmp_path
):
    (tmp_path / "slow.py").write_text(f"""
import os, sys, time
class Slow:
    def find_spec(self, name, *_):
        while name == "jupyter_gpu_guard.guard" and not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.02)
sys.meta_path.insert(0, Slow())""")
    server = start_server(simulator, f"--config={tmp_path / 'slow.py'}")
    url = f"ws{server.url[4:]}api/events/subscribe?token={server.token}"

    with closing(websocket.create_connection(url, timeout=60)) as events:
        (tmp_path / "go").touch()
        server.notebook("A.ipynb").change(pinned=True)
        assert any("jupyter-gpu-guard:kernel" in event for event in events)
