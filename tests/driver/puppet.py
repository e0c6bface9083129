"""A process on a simulated machine that evaluates what it is sent."""

import functools
import os
import pickle
import subprocess
import sys

import pytest

from jupyter_gpu_guard.identity import start_of

PID_NAMESPACE = ("unshare", "-Urpf", "--mount-proc", "--kill-child")

_PROGRAM = """
import ctypes, os, pickle, sys, threading, time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

cuda = ctypes.CDLL("libcuda.so.1")
pointer = c_uint64()

def hold(size, ordinal=0, managed=False):
    context = c_void_p()
    allocate = cuda.cuMemAllocManaged if managed else cuda.cuMemAlloc_v2
    return (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(byref(context), ordinal)
        or cuda.cuCtxSetCurrent(context)
        or allocate(byref(pointer), c_size_t(size), 1)
    )

def work():
    return cuda.cuMemsetD8_v2(pointer, 1, c_size_t(1))

def fetch(size, offset=0):
    host = ctypes.create_string_buffer(size)
    return cuda.cuMemcpyDtoH_v2(host, c_uint64(pointer.value + offset), c_size_t(size)), host.raw

def store(content, offset=0):
    return cuda.cuMemcpyHtoD_v2(c_uint64(pointer.value + offset), content, c_size_t(len(content)))

def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()
    return thread.native_id

def fork():
    return os.fork() or time.sleep(600) or os._exit(0)

def read():
    from jupyter_gpu_guard.driver.reader import Reader
    reader = Reader()
    while (reading := reader.read()).problem:
        pass
    reader.close()
    return reading

for line in sys.stdin:
    pickle.dump(eval(line), sys.stdout.buffer)
    sys.stdout.flush()
"""


class Puppet:
    def __init__(self, simulator, *, prefix=(), **variables):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", _PROGRAM],
            env=os.environ | simulator.environment() | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self.process.pid
        self.started_at = start_of(self.pid)

    def send(self, expression):
        self.process.stdin.write(f"{expression}\n".encode())
        self.process.stdin.flush()

    def answer(self):
        return pickle.load(self.process.stdout)

    def __call__(self, expression):
        self.send(expression)
        return self.answer()

    def hold(self, size):
        assert self(f"hold({size})") == 0
        return self

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def puppet():
    """Starts puppets, and kills them afterwards."""
    started = []

    def start(simulator, **options):
        started.append(Puppet(simulator, **options))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@functools.cache
def _can_unshare():
    try:
        return subprocess.run([*PID_NAMESPACE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_namespaces = pytest.mark.skipif(
    not _can_unshare(), reason="this machine does not allow unprivileged namespaces"
)
