import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cells import hold, take
from support.waiting import eventually

from jupyter_gpu_guard.simulator import Simulator
from jupyter_gpu_guard.units import GIB

VARIABLES = ("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE")
GROWTH = f"list(map(__import__('os').getenv, {VARIABLES}))"


@pytest.fixture
def simulator(tmp_path):
    return Simulator(tmp_path / "simulator", gpu_bytes=[11 * GIB] * 3)


@pytest.fixture
def server(share_server):
    return share_server(gpus=3)


def lands_on(notebook):
    """The index of the GPU where a gigabyte that it takes now ends up."""
    used = notebook.server.simulator.used_bytes
    indexes = range(len(notebook.server.simulator.uuids))
    before = [used(index) for index in indexes]
    notebook.run(hold(1))
    (index,) = (index for index in indexes if used(index) >= before[index] + GIB)
    return index


def test_a_choice_works_at_once_until_cuda_is_loaded_and_survives_restart_and_rename(server):
    uuids = server.simulator.uuids
    server.simulator.occupy(int(10.5 * GIB), 0)
    notebook = server.notebook("B.ipynb")
    remedies = eventually(lambda: notebook.info()["warning"])["remedies"]
    assert (remedies[0]["kind"], remedies[0]["gpu"]) == ("use_gpu", uuids[1])

    info = notebook.change(gpus=[uuids[2], uuids[1]]).json()
    assert (info["needs_restart"], info["warning"]) == (False, None)
    assert info["visible_gpus"] == [uuids[2], uuids[1]]
    assert lands_on(notebook) == 2

    info = notebook.change(gpus=[uuids[1]]).json()
    assert (info["needs_restart"], info["visible_gpus"][0]) == (True, uuids[2])
    notebook.rename("C.ipynb")
    notebook.restart()
    assert lands_on(notebook) == 1
    assert not notebook.info()["needs_restart"]

    notebook.shut_down()
    notebook = server.notebook("C.ipynb")
    assert lands_on(notebook) == 1
    notebook.change(gpus="default")
    notebook.restart()
    assert notebook.value("__import__('os').getenv('CUDA_VISIBLE_DEVICES')") is None


def test_a_choice_during_a_cell_waits_for_it_and_needs_a_restart_only_if_that_used_a_gpu(server):
    wait = "import os, time\nprint(flush=True)\nwhile not os.path.exists({!r}): time.sleep(0.05)"
    for name, then, too_late in (("A", "pass", False), ("B", hold(1), True)):
        notebook = server.notebook(f"{name}.ipynb")
        notebook.run("pass")
        notebook.change(grow_on_demand=False)  # Returns once the agent is in.
        cell = notebook.start(f"{wait.format(name)}\n{then}")
        notebook.wait(cell, until=lambda cell: cell.stdout)

        info = notebook.change(gpus=[server.simulator.uuids[2]]).json()

        assert (info["choice_pending"], info["needs_restart"]) == (True, False)
        (server.root / name).touch()
        eventually(lambda notebook=notebook: not notebook.info()["choice_pending"])
        assert notebook.info()["needs_restart"] is too_late
        assert too_late or lands_on(notebook) == 2


def test_the_warning_leaves_a_notebook_that_uses_only_another_gpu(server):
    server.simulator.occupy(int(10.5 * GIB), 0)
    notebook = server.notebook("A.ipynb")
    eventually(lambda: notebook.info()["warning"])
    notebook.run(take("model", 1, "cuda:1"))
    eventually(lambda: notebook.info()["warning"] is None)


def test_no_gpu_can_be_chosen_and_code_that_overrides_the_choice_is_reported(server):
    notebook = server.notebook("A.ipynb")
    assert notebook.change(gpus=[]).json()["visible_gpus"] == []
    notebook.run("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '2'")
    eventually(lambda: notebook.info()["choice_overridden"])
    assert notebook.info()["visible_gpus"] == [server.simulator.uuids[2]]


def test_the_server_s_own_limit_is_never_widened(start_server, simulator):
    uuids = simulator.uuids
    server = start_server(simulator, env={"CUDA_VISIBLE_DEVICES": "2,1"})
    simulator.occupy(GIB, 2)
    notebook = server.notebook("A.ipynb")

    refusal = notebook.change(gpus=[uuids[0]])
    assert (refusal.status_code, refusal.json()["reason"]) == (409, "not_allowed")
    assert notebook.info()["allowed_gpus"] == [uuids[2], uuids[1]]
    assert notebook.change(gpus="freest").json()["visible_gpus"] == [uuids[1]]
    assert lands_on(notebook) == 1
    assert notebook.value("__import__('os').getenv('CUDA_DEVICE_ORDER')") is None


def test_inherited_numbers_are_read_in_cuda_s_order_where_that_differs(start_server, tmp_path):
    simulator = Simulator(tmp_path / "mixed", gpu_bytes=[8 * GIB, 11 * GIB, 24 * GIB])
    simulator.set_fastest(2)
    server = start_server(simulator, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    notebook, uuids = server.notebook("A.ipynb"), simulator.uuids

    assert eventually(lambda: notebook.info()["allowed_gpus"]) == [uuids[2], uuids[0]]
    notebook.change(gpus=[uuids[0]])
    assert lands_on(notebook) == 0


def test_the_freest_policy_spreads_kernels_that_start_together(start_server, simulator):
    server = start_server(simulator, "--GpuGuard.assign_freest_gpu=True")
    with ThreadPoolExecutor() as pool:
        notebooks = list(pool.map(server.notebook, ["A.ipynb", "B.ipynb", "C.ipynb"]))
    for notebook in notebooks:
        eventually(lambda notebook=notebook: len(notebook.info()["visible_gpus"]) == 1)
    assert sorted(map(lands_on, notebooks)) == [0, 1, 2]


def test_grow_on_demand_for_one_notebook_and_for_all_respects_the_kernelspec(server):
    spec = server.home / "data" / "kernels" / "own" / "kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    env = {"TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    spec.write_text(
        json.dumps({"argv": argv, "language": "python", "display_name": "", "env": env})
    )

    notebook = server.notebook("tf.ipynb")
    assert notebook.value(GROWTH) == [None, None]
    assert not notebook.change(grow_on_demand=True).json()["needs_restart"]
    assert notebook.value(GROWTH) == ["true", "false"]

    server.request("PATCH", "preferences", {"grow_on_demand": True})
    assert server.notebook(None).value(GROWTH) == ["true", "false"]
    assert server.notebook("own.ipynb", kernel_name="own").value(GROWTH) == ["false", "false"]


def test_the_server_s_settings_win_over_the_user_s_choices(start_server, simulator):
    server = start_server(
        simulator, "--GpuGuard.grow_on_demand=True", "--GpuGuard.allow_park=False"
    )
    notebook = server.notebook("A.ipynb")

    assert notebook.change(grow_on_demand=False).json()["reason"] == "locked"
    assert server.request("PATCH", "preferences", {"allow_park": True}).status_code == 409
    assert server.get("preferences")["locked"] == ["allow_park", "grow_on_demand"]
    assert notebook.value(GROWTH) == ["true", "false"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--AsyncMappingKernelManager.use_pending_kernels=True"],
        [
            "--ServerApp.kernel_manager_class="
            "jupyter_server.services.kernels.kernelmanager.MappingKernelManager"
        ],
    ],
    ids=["pending kernels", "synchronous manager"],
)
def test_other_kernel_managers_get_the_same(start_server, simulator, arguments):
    server = start_server(simulator, *arguments)
    notebook = server.notebook("A.ipynb")
    notebook.run("pass")
    notebook.change(gpus=[simulator.uuids[1]])
    assert lands_on(notebook) == 1
    server.do(server.holder("A.ipynb", state="idle"), "restart")
    notebook.connect()
    assert lands_on(notebook) == 1


def test_without_a_driver_kernels_get_only_an_inert_mark(start_server, simulator):
    simulator.fail("not_loaded")
    server = start_server(simulator)
    notebook = server.notebook("A.ipynb")
    assert server.state()["problem"]["cause"] == "no_driver"

    names = notebook.value("list(__import__('os').environ)")
    assert [name for name in names if name not in server.env and "GPU" in name] == [
        "JUPYTER_GPU_GUARD_LAUNCH"
    ]
    assert notebook.value("[m for m in __import__('sys').modules if 'gpu_guard' in m]") == []
    assert server.log.count("GPU Guard") == 1
