"""What a reading says on each kind of machine."""

import os

import psutil
import pytest
from driver.puppet import PID_NAMESPACE, needs_namespaces
from support.waiting import eventually

from jupyter_gpu_guard.simulator import CONTEXT_BYTES
from jupyter_gpu_guard.units import GIB, MIB


def test_figures_match_the_machine(machine, reader, puppet):
    simulator = machine([11 * GIB, 24 * GIB], reserved_bytes=256 * MIB)
    holder = puppet(simulator).hold(GIB)

    reading = reader.read()

    first, second = reading.devices
    assert (reading.driver_version, reading.cuda_version) == ("580.95.05", "13.0")
    assert [first.gpu.uuid, second.gpu.uuid] == simulator.uuids
    assert first.processes == {holder.pid: GIB + CONTEXT_BYTES}
    assert first.gpu.used_bytes == GIB + CONTEXT_BYTES
    assert (second.gpu.used_bytes, second.gpu.free_bytes) == (0, 24 * GIB - 256 * MIB)
    assert (simulator.directory / "dev" / first.device_file).exists()


def test_work_is_reported_once(machine, reader, puppet):
    holder = puppet(machine()).hold(GIB)
    assert reader.read().devices[0].working == set()
    holder("work()")
    assert reader.read().devices[0].working == {holder.pid}
    assert reader.read().devices[0].working == set()


def test_a_process_in_several_lists_is_counted_once(machine, reader):
    simulator = machine()
    simulator.occupy(GIB, pid=11, lists=["compute", "graphics"])
    simulator.occupy(2 * GIB, pid=12, lists=["graphics"])
    simulator.occupy(3 * GIB, pid=13, lists=["mps", "compute"])

    (device,) = reader.read().devices

    assert device.processes == {11: GIB, 12: 2 * GIB, 13: 3 * GIB}
    assert device.graphics == {12}
    assert device.gpu.mps


@pytest.mark.parametrize("version", ["470.82.01", "535.54.03", "535.104.05", "580.95.05"])
def test_long_lists_are_read_on_every_driver(machine, reader, version):
    simulator = machine(driver_version=version)
    sizes = {pid: pid * 1024 for pid in range(1, 1001)}
    for pid, size in sizes.items():
        simulator.occupy(size, pid=pid)

    (device,) = reader.read().devices

    assert device.processes == sizes
    assert device.gpu.used_bytes == sum(sizes.values())


def test_a_sum_that_overshoots_is_read_again(machine, reader):
    simulator = machine()
    simulator.occupy(GIB, pid=11)
    simulator.tear_readings(1)
    assert reader.read().devices[0].gpu.used_bytes == GIB


def test_used_memory_that_falls_by_itself_is_read_again(machine, reader):
    """The list may be from before a process gave memory back, and the total from after."""
    simulator = machine()
    simulator.occupy(GIB)
    reader.read()
    simulator.tear_readings(1)
    assert reader.read().devices[0].gpu.used_bytes == GIB


def test_each_mig_slice_is_a_gpu_with_an_index_of_its_own(machine, reader, puppet):
    simulator = machine([40 * GIB, 11 * GIB], mig={0: [10 * GIB, 20 * GIB]})
    _, whole, small, large = simulator.uuids
    holder = puppet(simulator, CUDA_VISIBLE_DEVICES=large).hold(GIB)

    devices = reader.read().devices

    assert [(each.gpu.index, each.gpu.uuid, each.gpu.mig) for each in devices] == [
        (0, small, True),
        (1, whole, False),
        (2, large, True),
    ]
    assert devices[2].processes == {holder.pid: GIB + CONTEXT_BYTES}
    assert devices[2].gpu.total_bytes == 20 * GIB
    assert devices[2].gpu.utilization_percent is devices[2].working is None


def test_unified_memory_shows_the_hosts_figures(machine, reader):
    machine(unified=True).occupy(MIB, pid=11)

    (device,) = reader.read().devices

    assert device.gpu.unified
    assert "RAM" in device.gpu.note
    assert device.gpu.total_bytes == psutil.virtual_memory().total
    assert device.processes == {11: MIB}


def test_wsl_gives_no_sizes_and_no_usable_ids(machine, reader):
    machine(wddm=True).occupy(GIB, pid=os.getpid())

    reading = reader.read()

    assert reading.devices[0].processes == {os.getpid(): None}
    assert (reading.wddm, reading.foreign_ids) == (True, True)


def test_a_change_of_compute_mode_is_noticed(machine, reader):
    simulator = machine()
    assert not reader.read().devices[0].gpu.exclusive
    simulator.set_exclusive()
    assert reader.read().devices[0].gpu.exclusive


def test_mixed_models_are_ranked_in_cudas_own_order(machine, reader, monkeypatch):
    simulator = machine([8 * GIB, 11 * GIB, 24 * GIB])
    simulator.set_fastest(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    eventually(lambda: [each.gpu.cuda_rank for each in reader.read().devices] == [1, 2, 0])
    assert simulator.used_bytes(2) == 0


def test_a_machine_without_cards_says_so(machine, reader):
    machine([])
    assert reader.read().problem.summary == "The NVIDIA driver reports no GPU."


@needs_namespaces
@pytest.mark.parametrize(
    ("version", "processes", "foreign_ids", "working"),
    [
        ("580.95.05", {1: GIB + CONTEXT_BYTES}, False, set()),
        ("565.57.01", {1: GIB + CONTEXT_BYTES}, False, None),
        ("550.163.01", {1: None}, False, None),
        ("525.60.13", {500: 2 * GIB + CONTEXT_BYTES, 501: GIB + CONTEXT_BYTES}, True, None),
    ],
)
def test_in_a_container(machine, puppet, version, processes, foreign_ids, working):
    simulator = machine(driver_version=version, first_host_pid=500)
    puppet(simulator).hold(2 * GIB)

    reading = puppet(simulator, prefix=PID_NAMESPACE).hold(GIB)("read()")

    (device,) = reading.devices
    assert (device.processes, device.working) == (processes, working)
    assert device.gpu.used_bytes == 3 * GIB + 2 * CONTEXT_BYTES
    assert (reading.foreign_ids, reading.hides_neighbours) == (foreign_ids, not foreign_ids)
