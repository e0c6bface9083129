"""`explain` and `doctor` as real commands, on a simulated machine."""

import gzip
import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from diagnosis.machines import CUDNN_FAILED, OUT_OF_MEMORY
from support.server import private_environment

from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB, MIB

HOLD = """
import sys, torch
held = int(sys.argv[1]) and torch.empty(int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


class Shell:
    def __init__(self, home, stack):
        self.simulator = Simulator(home / "machine", [11 * GIB, 11 * GIB])
        self.env = private_environment(home, self.simulator) | {"HOME": str(home)}
        self._stack = stack

    def hold(self, size, **variables):
        process = subprocess.Popen(
            [sys.executable, "-c", HOLD, str(size)],
            env=self.env | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._stack.enter_context(process).stdout.readline()
        return process.pid

    def run(self, *arguments, text=b""):
        command = [sys.executable, "-m", "jupyter_gpu_guard", *map(str, arguments)]
        return subprocess.run(command, input=text, env=self.env, capture_output=True)

    def json(self, *arguments, text=""):
        return json.loads(self.run(*arguments, "--json", text=text.encode()).stdout)


@pytest.fixture
def shell(tmp_path):
    with ExitStack() as stack:
        yield Shell(tmp_path, stack)


def test_explain_names_the_holder_and_gives_commands(shell):
    holder, failed = shell.hold(10 * GIB), shell.hold(100 * MIB)
    finding = shell.json("explain", "--pid", failed, text=CUDNN_FAILED)
    (blamed,) = finding["holders"]
    assert finding["cause"] == "contention"
    assert str(holder) in blamed
    assert "export CUDA_VISIBLE_DEVICES=1" in finding["remedies"][0]["command"]
    assert any("assumes" in line for line in finding["evidence"])


def test_explain_reads_the_environment_of_the_process(shell):
    failed = shell.hold(0, CUDA_VISIBLE_DEVICES="7")
    assert shell.json("explain", "--pid", failed, text=CUDNN_FAILED)["cause"] == "hidden_gpu"


def test_explain_spares_a_holder_that_started_after_the_log_ended(shell, tmp_path):
    log = tmp_path / "train.log"
    log.write_text(OUT_OF_MEMORY)
    os.utime(log, (0, 0))
    shell.hold(10 * GIB)
    finding = shell.json("explain", log)
    assert (finding["cause"], finding["holders"]) == ("unknown", [])


def test_explain_prints_null_for_an_ordinary_error(shell):
    result = shell.run("explain", "--json", text=b"KeyError: 'cuda'")
    assert (result.returncode, result.stdout) == (0, b"null\n")


def test_explain_keeps_error_text_as_text(shell):
    result = shell.run("explain", text=b"\xff [bold]\x1b]0;title\x07 an illegal memory access")
    assert b"[bold]\\x1b]0;title\\x07" in result.stdout


def test_explain_reads_gzip_from_a_pipe_and_refuses_a_damaged_notebook(shell):
    packed = shell.run("explain", "--json", text=gzip.compress(b"an illegal memory access"))
    assert json.loads(packed.stdout)["cause"] == "program_bug"
    damaged = shell.run("explain", text=b'{"cells": [')
    assert (damaged.returncode, b"The notebook is damaged" in damaged.stderr) == (2, True)


def test_doctor_passes_a_healthy_machine_and_fails_a_broken_one(shell):
    healthy = shell.run("doctor")
    assert healthy.returncode == 0
    assert b"Driver: 580.95.05, supports CUDA 13.0" in healthy.stdout
    shell.simulator.fail("version_mismatch")
    broken = shell.run("doctor", "--json")
    assert broken.returncode == 1
    assert json.loads(broken.stdout)["checks"][0]["finding"]["cause"] == "driver_broken"


def test_doctor_checks_the_environment_of_a_process(shell, tmp_path):
    (tmp_path / "site/paddle/version").mkdir(parents=True)
    (tmp_path / "site/paddle/version/__init__.py").write_text("cuda_version = '14.0'")
    pid = shell.hold(0, PYTHONPATH=f"{shell.env['PYTHONPATH']}{os.pathsep}{tmp_path / 'site'}")
    checks = {check["name"]: check for check in shell.json("doctor", "--pid", pid)["checks"]}
    assert checks["Paddle"]["finding"]["cause"] == "driver_too_old"


@pytest.mark.parametrize("arguments", [("--pid", 2**31 - 1), ("--python", "no-such-python")])
def test_doctor_refuses_what_it_cannot_examine(shell, arguments):
    result = shell.run("doctor", *arguments)
    assert result.returncode == 2
    assert str(arguments[1]).encode() in result.stderr
