import os
import signal
import stat
import subprocess
import sys

import psutil
import pytest
from support.kernel import relays
from support.waiting import eventually

from jupyter_gpu_guard.agent import relay
from jupyter_gpu_guard.diagnosis.death import since

FATAL = "F cudnn: could not create a handle"
# PyDLL keeps the GIL, as a library that aborts does, so no thread of the kernel can react.
ABORT = f"""
import ctypes
libc = ctypes.PyDLL(None)
def train():
    libc.write(2, b"{FATAL}\\n", {len(FATAL) + 1}); libc.abort()
train()
"""


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stderr_up_to(kernel, last):
    text = ""
    while not text.endswith(last):
        text += kernel.wait_for("stream", name="stderr")["content"]["text"]
    return text


@pytest.fixture
def tail(tmp_path):
    return tmp_path / "tail"


@pytest.fixture
def captured(kernel, tail):
    assert kernel.ask("capture_stderr", path=str(tail))["status"] == "ok"
    assert (relays(kernel), tail.exists()) == ([], False)
    kernel.run("import os, torch, cupy")
    return kernel


def test_the_fatal_line_and_the_traceback_survive_an_interrupt_and_an_abort(captured, tail):
    (process,) = relays(captured)
    os.killpg(captured.pid, signal.SIGINT)

    captured.client.execute(ABORT)

    assert captured.manager.provisioner.process.wait(60) == -signal.SIGABRT
    eventually(lambda: has_exited(process))
    line, _, traceback = since(tail.read_text(), None).partition("\n")
    assert line == FATAL
    assert "Fatal Python error: Aborted" in traceback
    assert " in train" in traceback
    assert stat.S_IMODE(tail.stat().st_mode) == 0o600


def test_the_relay_exits_though_a_detached_job_keeps_its_pipes(torch_kernel, tail):
    kernel = torch_kernel
    kernel.ask("capture_stderr", path=str(tail))
    (process,) = relays(kernel)
    kernel.run("import os, signal\njob = os.fork()\nif not job: os.setsid(); signal.pause()")
    job = psutil.Process(int(kernel.value("job")))
    try:
        kernel.client.execute(ABORT)
        kernel.manager.provisioner.process.wait(60)
        eventually(lambda: has_exited(process))
        assert FATAL in tail.read_text()
    finally:
        job.kill()


def test_the_notebook_gets_the_same_standard_error_even_if_the_relay_is_killed(captured):
    text = "".join(f"\x1b[31m{number}\r\n" for number in range(20_000))
    captured.run(
        f"os.write(2, {text.encode()!r}); os.system('echo child > /dev/stderr; echo end >&2')"
    )
    assert stderr_up_to(captured, "end\n") == text + "child\nend\n"

    (process,) = relays(captured)
    process.kill()

    eventually(lambda: has_exited(process))
    captured.run("os.write(2, b'still here')")
    assert stderr_up_to(captured, "here") == "still here"


def test_a_first_import_inside_a_redirect_leaves_standard_error_to_the_notebook(kernel, tail):
    kernel.ask("capture_stderr", path=str(tail))
    kernel.run(
        "import os; saved = os.dup(2); os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n"
        "import torch\n"
        "os.dup2(saved, 2); os.close(saved)"
    )
    assert relays(kernel) == []

    kernel.run("os.write(2, b'heard')")

    assert stderr_up_to(kernel, "heard") == "heard"
    assert since(tail.read_text(), None) == "heard"


def test_the_users_own_redirect_stands_when_the_relay_goes(captured):
    (process,) = relays(captured)
    captured.run("log = open('log', 'w'); os.dup2(log.fileno(), 2)")
    process.kill()
    eventually(lambda: has_exited(process))

    captured.run("import time; time.sleep(0.1); os.write(2, b'logged')")

    assert (captured.directory / "log").read_text() == "logged"


def test_waiting_for_every_child_ends(captured):
    assert len(relays(captured)) == 1
    assert captured.attempt("while True: os.wait()")["ename"] == "ChildProcessError"


def test_a_flood_costs_bounded_memory_and_disk(tail):
    stderr_out, stderr_in = os.pipe()
    crash_out, crash_in = os.pipe()
    alive_out, alive_in = os.pipe()
    with tail.open("wb") as file:
        descriptors = (stderr_out, crash_out, file.fileno(), alive_in)
        arguments = map(str, (os.getpid(), *descriptors))
        subprocess.run(
            [sys.executable, "-I", "-S", relay.__file__, "gpu-guard-relay", *arguments],
            pass_fds=descriptors,
            stdout=subprocess.DEVNULL,
        )
    for descriptor in (stderr_out, crash_out, crash_in, alive_in):
        os.close(descriptor)
    (process,) = relays(psutil.Process())
    with os.fdopen(stderr_in, "wb") as stderr:
        for _ in range(50):
            stderr.write(b"x" * 1_000_000)
        resident = process.memory_info().rss
        stderr.write(b"last words")
    with os.fdopen(alive_out, "rb") as alive:
        assert alive.read() == b""

    assert resident < 30_000_000
    assert tail.stat().st_size == relay.TAIL_BYTES
    assert since(tail.read_text(), None).endswith("xxlast words")
