"""Finds forked workers that keep a dead parent's GPU memory. The driver does not list them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from .processes import Process, open_files

# Linux sets this flag at fork and clears it at exec.
_FORKED_WITHOUT_EXEC = 0x40


def orphaned_forks(
    processes: Iterable[Process], device_files: Collection[str]
) -> dict[Process, set[str]]:
    """Return each such worker among ``processes``, with the device files that it holds."""
    found = {}
    for process in processes:
        parent = _parent_of_fork(process.pid)
        held = cuda_devices(process.pid, device_files) if parent else None
        if parent and held and not cuda_devices(parent, held):
            found[process] = held
    return found


def cuda_devices(pid: int, device_files: Collection[str]) -> set[str]:
    """Return the device files that a process holds through CUDA, which monitors do not load."""
    with suppress(OSError):
        held = {path.name for path in open_files(pid) if path.parent.name == "dev"}
        held.intersection_update(device_files)
        if held and b"libcuda.so" in Path(f"/proc/{pid}/maps").read_bytes():
            return held
    return set()


def _parent_of_fork(pid: int) -> int | None:
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if int(fields[6]) & _FORKED_WITHOUT_EXEC:
            return int(fields[1])
    return None
