"""Finds the kernels that serve something, such as a Gradio app, and are in use though idle."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import psutil

from .listening import listening_ports
from .processes import Process, open_files

_SCAN_EVERY_SECONDS = 30
#: Returns ``listening_ports``, which are read once for all kernels.
_Listening = Callable[[], Mapping[int, int]]


class Listeners:
    """Remembers which kernels listen on a port, so that an idle one is seldom looked at."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, bool]] = {}

    def among(
        self,
        kernels: Mapping[str, tuple[int, int]],
        members: Mapping[str, Sequence[Process]],
        scrutinize: Collection[str],
    ) -> frozenset[str]:
        """Return the ids of the kernels that listen on more ports than their own.

        ``kernels`` has each one's number of own ports, and a count that its cells change.
        """
        known, self._seen, listening = self._seen, {}, cache(listening_ports)
        for key, (own_ports, use_count) in kernels.items():
            stamp = use_count, time.monotonic() // _SCAN_EVERY_SECONDS
            if key in scrutinize or key not in known or known[key][0] != stamp:
                known[key] = stamp, _listens_on_more(members.get(key, ()), own_ports, listening)
            self._seen[key] = known[key]
        return frozenset(key for key, (_, serves) in self._seen.items() if serves)


def _listens_on_more(members: Sequence[Process], own_ports: int, listening: _Listening) -> bool:
    """Return whether they listen on more than ``own_ports`` ports, or that cannot be told."""
    ports: set[int] = set()
    for process in members:
        try:
            ports.update(_ports_of(process.unverified_handle, listening))
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return True
    return len(ports) > own_ports


def _ports_of(process: psutil.Process, listening: _Listening) -> list[int]:
    try:
        ports = {f"socket:[{inode}]": port for inode, port in listening().items()}
        return [ports[name] for name in map(str, open_files(process.pid)) if name in ports]
    except OSError:  # psutil is slower, but works on any system and says what is wrong.
        connections = process.net_connections("tcp")
        return [c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN and c.laddr]
