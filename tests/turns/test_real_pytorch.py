"""The real allocator's waits. They fill the card, and so are for the simulator alone."""

import json

import pytest
from gpu.simulated.kernelspec import environment, frameworks_python, kernelspec
from support.cells import hold
from support.kernel import python_with
from support.turns import UNTIL_DONE, leave_free, ready, turns_taken, waiting
from support.waiting import eventually

from jupyter_gpu_guard.units import GIB

BEGIN = """
import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:{}"
import torch
def gib(n, **options): return torch.empty(int(n * 2**28), device="cuda", **options)
kept = torch.tensor([7.0]).cuda()"""


def interrupt(notebook, cell):
    notebook.interrupt()
    assert notebook.wait(cell).error.startswith("KeyboardInterrupt")
    eventually(lambda: notebook.server.waiting() == [])


@pytest.mark.parametrize("expandable", [False, True], ids=["default", "expandable"])
@pytest.mark.parametrize("version", ["newest", "oldest"])
def test_its_allocations_wait(server, version, expandable):
    python = frameworks_python() if version == "newest" else python_with("oldest-pytorch")
    directory = server.home / "data" / "kernels" / "real"
    directory.mkdir(parents=True)
    spec = kernelspec(python) | {"env": environment("${LD_LIBRARY_PATH}", python)}
    (directory / "kernel.json").write_text(json.dumps(spec))
    leave_free(server.simulator, int(3.7 * GIB))
    needy = ready(server, "needy.ipynb", BEGIN.format(expandable), kernel_name="real")
    holder = ready(server, "holder.ipynb", hold(2))
    assert needy.value("torch.cuda.memory_snapshot()[0]['is_expandable']") == expandable

    assert "Tried to allocate 5.00 GiB" in needy.run("gib(5)", fails=True).error
    needy.run("x = gib(0.6); del x; x = gib(0.9); del x")
    assert turns_taken(server) == [], "Its own cache was enough."

    holder.start(UNTIL_DONE)
    server.holder("holder.ipynb", lambda holder: holder["kernel"]["running_cell"])
    # The gradient of a sum over a slice is as large as the leaf, and is made by autograd's thread.
    cell = needy.start("leaf = gib(0.8, requires_grad=True); leaf[:5].sum().backward()")
    assert 0.8 * GIB <= waiting(needy)["needed_bytes"] < 0.83 * GIB
    interrupt(needy, cell)

    # One interrupt is enough also where the guard has not heard which cell it is.
    cell = needy.send("execute_request", {"code": "leaf[:5].sum().backward()", "silent": True})
    waiting(needy)
    interrupt(needy, cell)

    cell = needy.start("leaf[:5].sum().backward()")
    waiting(needy)
    (server.root / "done").touch()

    assert needy.wait(cell).status == "ok"
    assert needy.value("(kept.item(), leaf.grad.shape == leaf.shape)") == (7, True)
    assert turns_taken(server) == [("park", "holder.ipynb")]
