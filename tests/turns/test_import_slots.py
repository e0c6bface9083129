"""The native part finds PyTorch's call of cudaMalloc, however PyTorch was linked."""

import subprocess
import sys

import pytest

from jupyter_gpu_guard.agent import NATIVE_PART
from jupyter_gpu_guard.simulator.build import compile_library

#: After a first failure the hook says that the process is short, since a wait would come next.
PROGRAM = """
import ctypes, sys
allocator, native = map(ctypes.CDLL, sys.argv[1:])
native.attach.restype = native.is_short.restype = ctypes.c_bool
import _simulated_cuda; _simulated_cuda.use(0)
print(native.attach(), native.is_short())
error = allocator.allocate(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2**44))
print(error, native.is_short())"""


@pytest.mark.parametrize(
    "flags", [(), ("-fno-plt", "-Wl,-z,relro,-z,now")], ids=["as on PyPI", "as on conda-forge"]
)
def test_a_failed_allocation_goes_through_the_hook(tmp_path, simulator, flags):
    compile_library("allocator.so", tmp_path, *flags)
    command = [sys.executable, "-c", PROGRAM, tmp_path / "allocator.so", NATIVE_PART]
    printed = subprocess.check_output(command, env=simulator.environment(), text=True)
    assert printed == "True False\n2 True\n"
