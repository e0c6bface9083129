"""The reader's process: faults, deadlines and its lifetime."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from driver.processes import driver_processes
from support.waiting import eventually

from jupyter_gpu_guard.driver import power
from jupyter_gpu_guard.driver import reader as reader_module
from jupyter_gpu_guard.units import GIB


def healthy(reader):
    return eventually(lambda: not (reading := reader.read()).problem and reading)


@pytest.fixture
def impatient(monkeypatch):
    def shorten(**limits):
        for name, seconds in {"DEADLINE_SECONDS": 0.1, **limits}.items():
            monkeypatch.setattr(reader_module, name, seconds)

    return shorten


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("not_loaded", "no_driver", "not loaded"),
        ("version_mismatch", "driver_broken", "old version"),
        ("no_permission", "driver_broken", "not allowed"),
        ("devices_revoked", "driver_broken", "unknown error"),
        ("segfault", "driver_broken", "crashes"),
    ],
)
def test_a_fault_is_the_same_finding_in_mid_run_and_at_start(machine, reader, fault, cause, words):
    simulator = machine()
    assert reader.read().devices
    simulator.fail(fault)

    first = reader.read()
    calls = simulator.nvml_calls
    eventually(lambda: reader.read() == first and simulator.nvml_calls > calls)

    assert (first.problem.cause, first.devices) == (cause, ())
    assert words in first.problem.summary
    assert first.problem.remedies
    simulator.recover()
    assert healthy(reader).devices


def test_a_broken_driver_is_not_asked_on_every_read(machine, reader, monkeypatch):
    monkeypatch.setattr(reader_module, "FIRST_RETRY_SECONDS", 600)
    simulator, patient = machine(), reader_module.Reader()
    simulator.fail("not_loaded")
    assert {patient.read().problem.cause for _ in range(20)} == {"no_driver"}
    assert simulator.nvml_calls == 1


def test_a_lost_gpu_leaves_the_others_and_keeps_its_name(machine, reader):
    simulator = machine([11 * GIB] * 2)
    simulator.lose_gpu(0)
    lost, working = (device.gpu for device in reader.read().devices)
    assert "lost contact" in lost.problem.summary
    assert (lost.used_bytes, working.used_bytes, working.problem) == (None, 0, None)

    simulator.recover()
    simulator.lose_gpu(1)
    gpus = [device.gpu for device in reader.read().devices]
    assert [gpu.uuid for gpu in gpus] == simulator.uuids
    assert [bool(gpu.problem) for gpu in gpus] == [False, True]


def test_a_hung_process_is_replaced(machine, reader, impatient):
    simulator = machine()
    before = reader.read()
    (hung,) = driver_processes(simulator)
    simulator.fail("hang")
    impatient()

    stale = reader.read()

    assert (stale.problem.cause, stale.devices) == ("driver_hung", before.devices)
    simulator.recover()
    impatient(DEADLINE_SECONDS=60, HUNG_SECONDS=0)
    assert reader.read() == before
    eventually(lambda: not hung.is_running())


def test_a_slow_driver_delivers_late_figures_as_old_ones(machine, reader, impatient):
    simulator = machine()
    reader.read()
    simulator.slow_down(0.05)
    simulator.occupy(GIB)
    impatient()

    late = eventually(lambda: (each := reader.read()).devices[0].gpu.used_bytes and each)

    assert late.problem.cause == "driver_hung"


def test_a_driver_that_makes_progress_is_not_taken_for_hung(machine, reader, impatient):
    simulator = machine([GIB] * 8)
    reader.read()
    processes = driver_processes(simulator)
    simulator.slow_down(0.07)
    simulator.occupy(GIB)
    impatient(HUNG_SECONDS=3)

    eventually(lambda: reader.read().devices[0].gpu.used_bytes)

    assert driver_processes(simulator) == processes


def test_unkillable_processes_do_not_pile_up(machine, reader, impatient, monkeypatch):
    simulator = machine()
    simulator.fail("hang")
    impatient(HUNG_SECONDS=0)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "kill", lambda process: None)
        assert {reader.read().problem.cause for _ in range(6)} == {"driver_hung"}
    stuck = driver_processes(simulator)
    assert len(stuck) == reader_module.MAX_PROCESSES

    simulator.recover()
    for process in stuck:
        process.kill()
    impatient(DEADLINE_SECONDS=60)
    assert reader.read().devices


def test_a_hung_process_does_not_outlive_a_killed_parent(machine, puppet):
    simulator = machine()
    simulator.fail("hang")
    parent = puppet(simulator)
    parent.send("read()")
    eventually(lambda: simulator.nvml_calls)

    parent.kill()

    eventually(lambda: not driver_processes(simulator))


def test_the_process_runs_only_while_it_is_needed(machine, reader, monkeypatch):
    monkeypatch.setattr(reader_module, "IDLE_SECONDS", 0.2)
    simulator = machine()
    assert not driver_processes(simulator)
    assert reader.read().devices
    eventually(lambda: not driver_processes(simulator))
    assert reader.read().devices


def test_closing_ends_a_read_that_waits(machine, reader):
    simulator = machine()
    simulator.fail("hang")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.read)
        eventually(lambda: simulator.nvml_calls)
        reader.close()
        assert waiting.result(timeout=30).problem
    eventually(lambda: not driver_processes(simulator))


def test_threads_can_share_a_reader(machine, reader):
    machine()
    with ThreadPoolExecutor(8) as pool:
        readings = list(pool.map(reader.read, [False] * 200))
    assert all(reading.devices and not reading.problem for reading in readings)


def test_a_process_that_cannot_start_is_a_finding(reader, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "deleted"))
    assert "FileNotFoundError" in reader.read().problem.summary


@pytest.fixture
def power_state(tmp_path, monkeypatch):
    directory = tmp_path / "pci" / "0000:01:00.0" / "power"
    directory.mkdir(parents=True)
    (directory / "runtime_suspended_time").write_text("5000\n")
    monkeypatch.setattr(power, "NVIDIA_DEVICES", tmp_path / "pci")
    return lambda status: (directory / "runtime_status").write_text(f"{status}\n")


def test_background_reading_does_not_wake_a_sleeping_gpu(machine, reader, power_state):
    simulator = machine()
    power_state("suspended")
    assert reader.read(background=True).problem.cause == "gpu_asleep"
    assert simulator.nvml_calls == 0

    assert not reader.read().devices[0].gpu.asleep
    calls = simulator.nvml_calls
    assert reader.read(background=True).devices[0].gpu.asleep
    assert simulator.nvml_calls == calls


def test_background_reading_lets_an_unused_gpu_fall_asleep(machine, reader, power_state):
    simulator = machine()
    power_state("active")
    assert reader.read(background=True).devices
    calls = simulator.nvml_calls

    assert reader.read(background=True).devices
    assert simulator.nvml_calls == calls
    eventually(lambda: not driver_processes(simulator))


def test_background_reading_follows_a_laptop_gpu_in_use(machine, reader, power_state):
    simulator = machine()
    power_state("active")
    for pid in (11, 12):
        simulator.occupy(GIB, pid=pid)
        assert pid in reader.read(background=True).devices[0].processes


def test_a_slow_start_is_not_blamed_on_the_driver(
    machine, reader, impatient, tmp_path, monkeypatch
):
    machine()
    impatient()
    may_start = tmp_path / "may start"
    (tmp_path / "sitecustomize.py").write_text(
        f"import os, time\nwhile not os.path.exists({str(may_start)!r}): time.sleep(0.01)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    assert "still starting" in reader.read().problem.summary

    may_start.touch()
    assert healthy(reader).devices
