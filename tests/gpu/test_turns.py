"""Notebooks of the real frameworks take turns."""

import random

import pytest
from gpu.cells import PYTORCH, TENSORFLOW
from gpu.conftest import require
from support.turns import ready, turns_taken

from jupyter_gpu_guard.units import GIB

SIZE, ROOM = GIB, 3 * GIB // 2


@pytest.fixture
def server(server):
    server.request("PATCH", "preferences", {"take_turns": True})
    yield server
    server.end_kernels()


def shrink_the_card(server):
    """Automatic parks may take only half of the host's RAM, so a pinned notebook takes the rest."""
    filler = ready(server, "filler.ipynb")
    filler.change(pinned=True)
    filler.run(f"rest = {PYTORCH.allocate.format(size=f'torch.cuda.mem_get_info()[0] - {ROOM}')}")


@pytest.mark.parametrize("library", [PYTORCH, TENSORFLOW], ids=lambda library: library.module)
def test_four_notebooks_of_which_one_fits_run_in_any_order(server, request, library):
    require(PYTORCH)
    if require(library) is TENSORFLOW:
        request.getfixturevalue("can_park")
    notebooks = {name: ready(server, f"{name}.ipynb", "pass") for name in "ABCD"}
    loading = [(notebook, notebook.start(library.load)) for notebook in notebooks.values()]
    assert {notebook.wait(cell).status for notebook, cell in loading} == {"ok"}
    shrink_the_card(server)
    before, chance = len(turns_taken(server)), random.Random(0)

    for name in [*chance.sample("ABCD", k=4), *chance.choices("ABCD", k=4)]:
        notebooks[name].run(
            f"if 'kept' not in globals(): kept = {library.allocate.format(size=SIZE)}"
        )
        notebooks[name].run(library.print_digest(computes=False))

    parked = {label for action, label in turns_taken(server)[before:] if action == "park"}
    assert len(parked) >= 3
    assert "filler.ipynb" not in parked
