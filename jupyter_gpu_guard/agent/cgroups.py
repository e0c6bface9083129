"""Linux's control groups, which limit the RAM and CPU time of a container or a job."""

from __future__ import annotations

import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def own_groups(controller: str, root: Path, membership: Path) -> Iterator[tuple[Path, int]]:
    """Yield this process's group, and then its ancestors, whose limits bind it too.

    Each is a directory, with the version of cgroups that names its files.
    """
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for level in (group, *group.parents):
                yield (root / controller / level, 1) if controllers else (root / level, 2)


def usable_cpus(root: Path = ROOT, membership: Path = MEMBERSHIP) -> int:
    """Return how many CPUs this process can keep busy, within its affinity and its quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    count = len(os.sched_getaffinity(0))
    for group, version in own_groups("cpu", root, membership):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # With no limit, the quota is "max" or -1.
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count
