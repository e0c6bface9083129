"""The figures that the product has to agree with."""

import subprocess

import pytest

from jupyter_gpu_guard.units import MIB


def run(*arguments):
    command = ["nvidia-smi", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout


def _query(option):
    lines = run(option, "--format=csv,noheader,nounits").splitlines()
    return [[cell.strip() for cell in line.split(",")] for line in lines]


def works():
    try:
        return bool(run("--list-gpus"))
    except (OSError, subprocess.SubprocessError):
        return False


def _by_gpu(figure):
    rows = _query(f"--query-gpu=uuid,memory.{figure}")
    if not all(size.isdigit() for _, size in rows):
        pytest.skip("nvidia-smi has no figure for this GPU's memory")
    return {uuid: int(size) * MIB for uuid, size in rows}


def used_bytes():
    return _by_gpu("used")


def free_bytes():
    return _by_gpu("free")


def total_bytes():
    return _by_gpu("total")


def process_bytes(pid):
    """``None`` where nvidia-smi has no figure for it, as in some containers and on Windows."""
    rows = _query("--query-compute-apps=pid,used_memory")
    return (
        sum(int(used) * MIB for each, used in rows if each == str(pid) and used.isdigit()) or None
    )


def driver_version():
    return _query("--query-gpu=driver_version")[0][0]
