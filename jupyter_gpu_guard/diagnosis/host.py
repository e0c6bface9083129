"""Look-ups about the machine that have nothing to do with the driver. They change nothing."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ..units import GIB

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
SHARED_MEMORY = Path("/dev/shm")

# Limit, usage, the reclaimable part's key in memory.stat, and the file that counts kills.
_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
    "memory.oom_control",
)
_V2 = ("memory.max", "memory.current", "inactive_file", "memory.events")


@dataclass(frozen=True)
class HostMemory:
    """RAM as this process may use it: the machine's, or less under a cgroup's limit."""

    total_bytes: int
    available_bytes: int
    #: Processes of this cgroup that the system has killed for lack of RAM, so far.
    oom_kills: int | None = None
    shm_total_bytes: int | None = None
    shm_free_bytes: int | None = None
    #: Of the whole machine: what nothing uses, and the page cache that counts as available.
    free_bytes: int | None = None
    cached_bytes: int = 0

    @property
    def bytes_for_parks(self) -> int:
        """What is available, with some to spare."""
        return self.available_bytes - GIB


def host_memory(root: Path = CGROUP_ROOT, membership: Path = OWN_CGROUPS) -> HostMemory:
    ram = psutil.virtual_memory()
    if sys.platform == "win32":
        return HostMemory(ram.total, ram.available)
    total, available, kills = ram.total, ram.available, None
    for group, (limit_file, usage_file, reclaimable, events_file) in _cgroups(root, membership):
        with suppress(OSError, KeyError):
            kills = _counters(group / events_file)["oom_kill"] if kills is None else kills
        # An unlimited group's file says "max", and the root has none.
        with suppress(OSError, KeyError, ValueError):
            limit = int((group / limit_file).read_text())
            used = int((group / usage_file).read_text())
            used -= _counters(group / "memory.stat")[reclaimable]
            total, available = min(total, limit), min(available, max(limit - used, 0))
    shm = shutil.disk_usage(SHARED_MEMORY) if SHARED_MEMORY.is_dir() else None
    shm_total, shm_free = (shm.total, shm.free) if shm else (None, None)
    cached = max(ram.available - ram.free, 0)
    return HostMemory(total, available, kills, shm_total, shm_free, ram.free, cached)


def _cgroups(root: Path, membership: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """This process's memory cgroup, then its ancestors, whose limits bind it too."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / controllers / level, _V1 if controllers else _V2


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}


def compute_cache(environment: Mapping[str, str]) -> Path | None:
    """Where the driver keeps the kernels that it compiles, or ``None`` if it keeps none."""
    if environment.get("CUDA_CACHE_DISABLE") == "1":
        return None
    if chosen := environment.get("CUDA_CACHE_PATH"):
        return Path(chosen)
    if sys.platform == "win32":
        roaming = environment.get("APPDATA")
        return Path(roaming, "NVIDIA", "ComputeCache") if roaming else None
    home = environment.get("HOME")
    return Path(home, ".nv", "ComputeCache") if home else None


def unwritable_cache(environment: Mapping[str, str], uid: int | None = None) -> str | None:
    """The path that keeps the driver from writing its compute cache, if one does.

    ``uid`` is the user of the process in question, where that may not be us.
    """
    cache = compute_cache(environment)
    if cache is None:
        return None
    # os.path.exists, unlike Path.exists, answers False below a directory that is closed to us.
    nearest = next(filter(os.path.exists, (cache, *cache.parents)), cache)
    if not (nearest.is_dir() and _writable(nearest, uid)):
        return str(nearest)
    index = cache / "index"
    return str(index) if index.exists() and not _writable(index, uid) else None


def _writable(path: Path, uid: int | None) -> bool:
    # access() speaks for us alone, and tells root yes even where the file system will refuse.
    status = path.stat()
    bits = 0o022 if uid and uid != status.st_uid else 0o222
    return bool(status.st_mode & bits) and os.access(path, os.W_OK | (os.X_OK * path.is_dir()))
