"""Which Python code counts as taking an address."""

import linecache
import warnings
from types import SimpleNamespace

import pytest

from jupyter_gpu_guard.agent.addresses.cells import cells
from jupyter_gpu_guard.agent.addresses.sources import (
    _HELPERS,
    NAMES,
    name_in_bytecode,
    name_in_cell,
    name_in_file,
)

TAKES = {
    "p = w.data_ptr()": "data_ptr",
    "p = w.untyped_storage().data_ptr() + 4": "data_ptr",
    "take = torch.Tensor.const_data_ptr": "const_data_ptr",
    "view = w.__cuda_array_interface__": "__cuda_array_interface__",
    "p = getattr(w, 'data_ptr')()": "data_ptr",
    "exec('p = w.data_ptr()')": "data_ptr",
    "exec(f'p = {name}.data_ptr()')": "data_ptr",
    "get_ipython().run_cell_magic('time', '', '%pwd\\np = w.data_ptr()')": "data_ptr",
    "same = (p := w.data_ptr()) == other": "data_ptr",
    "same = keep(w.data_ptr()) == other": "data_ptr",
    "class Kernel:\n    def bind(self, w): self.p = w.data_ptr()": "data_ptr",
    "from bitsandbytes.functional import get_ptr as address": "get_ptr",
    "from safetensors.torch import *\np = storage_ptr(w)": "storage_ptr",
    "p = cupy.asarray(w).data.ptr": "data.ptr",
    "runtime.cudaStreamBeginCapture(stream, 0)": "cudaStreamBeginCapture",
    "graph = torch._C._CUDAGraph()": "_CUDAGraph",
}
HARMLESS = [
    "w = w + 1  # Not w.data_ptr()",
    "def f():\n    '''Unlike w.data_ptr(), it is safe.'''",
    "tied = a.data_ptr() == b.data_ptr()",
    "assert w.data_ptr() % 16 == 0",
    "get_ipython().run_cell_magic('time', '', 'a.data_ptr() != b.data_ptr()')",
    "is_on_gpu = hasattr(w, '__cuda_array_interface__')",
    "raise ValueError('It has no data_ptr to give')",
    "metadata_ptr = matrix.indptr",
]


@pytest.mark.parametrize("code", TAKES)
def test_code_that_can_keep_an_address_is_found_in_a_cell_and_in_a_file(code):
    assert name_in_cell(code) == name_in_file(code.encode()) == TAKES[code]


@pytest.mark.parametrize("code", HARMLESS)
def test_a_mention_or_a_comparison_keeps_nothing(code):
    assert (name_in_cell(code), name_in_file(code.encode())) == (None, None)


@pytest.mark.parametrize("name", [*sorted(NAMES), *_HELPERS])
def test_the_quick_first_pass_lets_every_name_through(name):
    libraries = ", ".join(_HELPERS.get(name, ["os"]))
    assert name_in_file(f"import {libraries}\nw.{name}()".encode()) == name


def test_a_librarys_word_counts_in_a_file_only_beside_that_library():
    assert name_in_file(b"console.begin_capture()") is None
    assert name_in_file(b"import cupy\nstream.begin_capture()") == "begin_capture"


def test_a_cell_that_does_not_parse_never_ran_but_such_a_file_may_have():
    code = "p = w.data_ptr(("
    assert (name_in_cell(code), name_in_file(code.encode())) == (None, "data_ptr")


def test_nested_bytecode_is_searched():
    code = compile("def f(): return lambda: [w.data_ptr() for w in all]", "<string>", "exec")
    assert name_in_bytecode(code) == "data_ptr"


def test_reading_code_shows_no_warning_about_it():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        assert name_in_cell(r"pattern = '\d'; w.data_ptr()") == "data_ptr"
    assert shown == []


def test_the_cells_of_ipython_7_are_found_too(monkeypatch):
    """This is how 7.34 keeps them. No environment of the tests has that version."""
    sources = {"seen": "a = 1\n", "stored": "b = 2\n", "silent": "c = 3\n"}
    cache = {key: (len(source), 0.0, [source], key) for key, source in sources.items()}
    monkeypatch.setattr(linecache, "_ipython_cache", cache, raising=False)
    history = SimpleNamespace(input_hist_parsed=["", "a = 1", "b = 2"])

    found = cells(SimpleNamespace(history_manager=history, compile=object()), known={"seen"})

    assert list(found) == [
        ("stored", "Cell [2]", "b = 2\n"),
        ("silent", "An unnumbered cell", "c = 3\n"),
    ]
