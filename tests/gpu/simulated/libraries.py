"""Builds NVIDIA's libraries for the real frameworks, without a CUDA toolkit.

A call that the C sources here lack fails and prints its name, unless `do_nothing.txt` lists it.
"""

import hashlib
import mmap
import re
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock

from jupyter_gpu_guard.simulator.build import LIBRARIES, SOURCES

HERE = Path(__file__).parent
DRIVER = [*(SOURCES / name for name in LIBRARIES["libcuda.so.1"]), HERE / "driver.c"]
RUNTIME = "libcudart.so.13"

#: PyTorch links all but the driver. TensorFlow and XLA look their libraries up by these names.
LOOKED_UP = [
    *("libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcudnn.so.9"),
    *("libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12"),
]
LOOKING_UP = ["tensorflow/libtensorflow_*.so.2", "jax_plugins/*/*.so", "torch/lib/libc10_cuda.so"]
_AFTER_CU = r"(?:[A-Z]|da[A-Z]|blas|dnn|fft|pti|rand|solver|sparse)\w+"
_IMPORT = re.compile(rf" ((?:__)?cu{_AFTER_CU}|(?:nccl|nvrtc|nvshmem)\w+)[@\n]")
# With the literal first, a gigabyte is searched in a second.
_STRING = re.compile(rf"cu(?<=\0cu){_AFTER_CU}(?=\0)".encode())
DO_NOTHING = re.sub("#.*", "", (HERE / "do_nothing.txt").read_text()).split()
_STUBS = """#include <stdio.h>
int succeed(void) { return 0; }
int refuse(const char *name) {
    fprintf(stderr, "The simulated driver does not have %s.\\n", name);
    return 801;
}"""


def built_for(packages):
    """The directory of libraries for the frameworks in that ``site-packages``."""
    sources = sorted([*SOURCES.iterdir(), *HERE.glob("*.[ct]*"), Path(__file__)])
    installed = "".join(sorted(path.name for path in packages.glob("*.dist-info")))
    version = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + installed.encode())
    directory = packages / f"simulated-cuda-{version.hexdigest()[:16]}"
    with FileLock(packages / "simulated-cuda.lock"):
        if not directory.exists():
            unfinished = directory.with_suffix(".part")
            unfinished.mkdir(exist_ok=True)
            _build(packages, unfinished)
            unfinished.rename(directory)
    return directory


def _build(packages, directory):
    torch = sorted(packages.glob("torch/lib/*.so"))
    names = {*_IMPORT.findall(_run("nm", "-D", "-u", *torch)), *_strings(packages)}
    linked = set(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", _run("readelf", "-d", *torch)))
    of_driver = {name for name in names if re.match(r"cu(?!File)[A-Z]", name)}

    _compile(directory, "libcuda.so.1", of_driver, *DRIVER)
    runtime = HERE / "runtime.c", HERE / "math.c"
    _compile(directory, RUNTIME, names - of_driver, *runtime, "-l:libcuda.so.1")
    for library in (linked | set(LOOKED_UP)) - {"libcuda.so.1", RUNTIME}:
        # The loader wants each library to know the symbol version that is asked of it. It then
        # takes the symbols from the runtime, which has them all, without versions.
        version = "NVSHMEM" if "nvshmem" in library else library
        (directory / "version").write_text(f"{version} {{ }};")
        _compile(directory, library, (), "-Wl,--version-script=version", f"-l:{RUNTIME}")


def _strings(packages):
    names = set()
    for path in (path for pattern in LOOKING_UP for path in packages.glob(pattern)):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            names.update(_STRING.findall(content))
    return {name.decode() for name in names}


def _compile(directory, library, stubs, *arguments):
    (directory / "stubs.c").write_text("\n".join([_STUBS, *map(_stub, sorted(stubs))]))
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-L."]
    flags += [f"-Wl,-Bsymbolic,--no-as-needed,-soname,{library}"]
    _run("cc", *flags, "-o", library, "stubs.c", *arguments, cwd=directory)


def _stub(name):
    if any(fnmatchcase(name, pattern) for pattern in DO_NOTHING):
        return f'int {name}(void) __attribute__((weak, alias("succeed")));'
    return f'__attribute__((weak)) int {name}(void) {{ return refuse("{name}"); }}'


def _run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout
