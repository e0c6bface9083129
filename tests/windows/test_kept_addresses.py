"""The search for kept addresses sees the DLLs of a kernel on Windows."""

from support.cells import hold
from windows.story import opened

#: The stand-in PyTorch's allocator calls the driver. Under this name, nobody has reviewed it.
LOAD = """import ctypes, os, shutil
shutil.copy(os.path.expandvars("%SystemRoot%/System32/allocator.dll"), "données.dll")
mine = ctypes.CDLL(os.path.abspath("données.dll"))"""


def test_a_dll_that_reaches_cuda_refuses_a_park_by_its_name(server):
    opened(server, "train.ipynb", f"{hold(0.25)}\n{LOAD}")
    holder = server.holder("train.ipynb", lambda holder: "park" in holder["actions"])

    refusal = server.act(holder, "park", method="tensors").json()

    assert "The library données.dll uses CUDA" in refusal["message"]
