from support.waiting import eventually

from jupyter_gpu_guard.simulator.control import CONTEXT_BYTES
from jupyter_gpu_guard.units import GIB


def held(gpus, gpu=0):
    return (gpus.used_bytes(gpu) - CONTEXT_BYTES) / GIB


def test_release_frees_cache_and_garbage_and_keeps_variables(torch_kernel, gpus):
    kernel = torch_kernel
    kernel.run(
        "import gc; gc.disable()\n"
        "kept = gib(2, 'cuda:1'); gib(3, 'cuda:1')\n"
        "cycle = [gib(1, 'cuda:1')]; cycle.append(cycle); del cycle"
    )
    status = kernel.ask("status")
    (device,) = status["devices"]
    assert (device["ordinal"], device["uuid"]) == (1, gpus.uuids[1])
    sizes = [device[f"{kind}_bytes"] / GIB for kind in ("reserved", "live", "cache")]
    assert sizes == [6, 3, 3]

    assert kernel.ask("release") == {"status": "ok", "released": ["pytorch"], "traceback": False}

    assert held(gpus, 1) == 2
    assert gpus.used_bytes(0) == 0
    assert kernel.value("kept.item()") == "1"


def test_a_framework_that_is_only_imported_gets_no_context(kernel, gpus):
    kernel.run("import torch, cupy, numba.cuda, paddle; torch.cuda.is_available()")
    for op in ("inspect", "release", "park_hazards"):
        assert kernel.ask(op)["status"] == "ok"
    status = kernel.ask("status")
    assert (status["devices"], status["keeps_memory"]) == ([], [])
    assert len(status["frameworks"]) == 4
    assert gpus.used_bytes(0) == 0


def test_release_empties_the_caches_of_cupy_numba_and_paddle(kernel, gpus):
    kernel.run(
        "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'\n"
        "import cupy, numba.cuda, paddle\n"
        "a, b, c = cupy.zeros(2**30), numba.cuda.device_array(2**30), paddle.zeros([2**30])\n"
        "cupy.zeros(2**31), numba.cuda.device_array(2**31), paddle.zeros([2**31]);"
    )
    assert kernel.ask("status")["devices"][0]["cache_bytes"] == 6 * GIB
    sizes = {v["name"]: v["bytes"] for v in kernel.ask("inspect")["variables"]}
    assert sizes == dict.fromkeys("abc", GIB)

    assert kernel.ask("release")["released"] == ["cupy", "numba", "paddle"]

    assert held(gpus) == 3
    assert gpus.used_bytes(1) == 0


def test_paddle_keeps_its_cache_where_emptying_it_would_take_another_gpu(kernel, gpus):
    kernel.run("import paddle; paddle.zeros([2**31]);")
    assert kernel.ask("status")["devices"][0]["cache_bytes"] == 0
    assert kernel.ask("release")["released"] == []
    assert (held(gpus), gpus.used_bytes(1)) == (2, 0)


def test_cupys_asynchronous_pool_is_counted_and_emptied(kernel, gpus):
    kernel.run(
        "import cupy; cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)\n"
        "kept = cupy.zeros(2**30); cupy.zeros(2**31);"
    )
    assert kernel.ask("status")["devices"][0]["cache_bytes"] == 2 * GIB
    kernel.ask("release")
    assert held(gpus) == 1


def test_what_cupy_could_not_give_back_is_not_offered_again(kernel):
    kernel.run(
        "import cupy; kept = cupy.zeros(2**30); cupy.zeros(2**31)\n"
        "cupy.get_default_memory_pool().free_all_blocks = lambda: None  # All of it is split."
    )
    kernel.ask("release")
    assert kernel.ask("status")["devices"][0]["cache_bytes"] == 0
    kernel.run("del kept")
    assert kernel.ask("status")["devices"][0]["cache_bytes"] == 3 * GIB


def test_a_release_on_one_gpu_leaves_the_cache_on_another(kernel, gpus):
    kernel.run("import cupy\nfor gpu in (0, 1): cupy.cuda.Device(gpu).use(); cupy.zeros(2**30)")
    kernel.ask("release", gpus=[gpus.uuids[1]])
    assert (held(gpus, 0), held(gpus, 1)) == (1, 0)


def test_actions_are_refused_while_a_cell_runs(torch_kernel, gpus):
    kernel = torch_kernel
    for wait in ("time.sleep(0.05)", "await asyncio.sleep(0.05)"):
        cell = kernel.client.execute(
            "import asyncio, time; x = gib(1); gib(2); print('begun', flush=True)\n"
            f"while True: {wait}",
            stop_on_error=False,
        )
        kernel.wait_for("stream")
        for op in ("release", "inspect", "close_gate", "park_hazards"):
            assert kernel.ask(op)["reason"] == "busy"
        assert kernel.ask("drop", names=["x"])["reason"] == "busy"
        assert held(gpus) >= 3
        kernel.manager.interrupt_kernel()
        kernel.reply(cell)
        eventually(lambda: kernel.ask("status")["running"] is False)


def test_a_cell_waits_for_an_action_that_has_begun(kernel, tmp_path):
    kernel.run(
        "import sys, threading\n"
        "order, cell_ran = [], threading.Event()\n"
        "class Slow:\n"
        "    def __del__(self):\n"
        "        print('collecting', flush=True)\n"
        "        cell_ran.wait(0.5)\n"
        "        order.append('action')\n"
        "slow = Slow()"
    )
    kernel.request("drop", names=["slow"])
    kernel.wait_for("stream")

    kernel.run("order.append('cell'); cell_ran.set()")

    assert kernel.value("order") == "['action', 'cell']"


def test_hazards_to_parking_are_named(torch_kernel):
    kernel = torch_kernel
    kernel.run("import cupy; x = gib(1)")
    assert kernel.ask("park_hazards")["hazards"] == []
    kernel.run("cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)")
    assert kernel.ask("park_hazards")["hazards"] == [
        "CuPy allocates managed memory.",
    ]
