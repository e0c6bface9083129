"""Recognises Ollama's processes, and finds the loopback address of its API.

``ollama serve`` listens for requests, and starts a runner for each loaded model. The runners hold
the GPU memory, and each listens on a port of its own.
"""

from __future__ import annotations

import ipaddress
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from .processes import Process
from .programs import OLLAMA

#: A host and a port.
Address = tuple[str, int]

_LISTENING = "0A"
_WORD_BYTES = 4


def ollama_of(process: Process) -> Process | None:
    """Return the Ollama server that a process is, or is a runner of."""
    parent = process.parent
    if parent and parent.program.label == OLLAMA and parent.other_account == process.other_account:
        return parent if parent.alive else None
    return process if process.program.label == OLLAMA else None


def api_addresses(server: Process) -> tuple[Address, ...]:
    """Return the loopback addresses that a server listens on, or none if that cannot be told.

    For a server of another account, those of its runners are among them.
    """
    with suppress(psutil.Error, OSError):
        if handle := server.handle():
            find = _of_process if server.other_account is None else _of_account
            local = ((_as_loopback(host), port) for host, port in find(handle))
            return tuple(dict.fromkeys((host, port) for host, port in local if host))
    return ()


def _of_process(server: psutil.Process) -> Iterator[Address]:
    for connection in server.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr:
            yield connection.laddr.ip, connection.laddr.port


def _of_account(server: psutil.Process) -> Iterator[Address]:
    """Yield where a server's account listens, if that account runs nothing else.

    Linux hides which process has a socket from other accounts, but shows which account has it.
    """
    if sys.platform != "linux":
        return
    account = server.uids().effective
    family = {server.pid, *(child.pid for child in server.children(recursive=True))}
    for pid in set(psutil.pids()) - family:
        with suppress(psutil.NoSuchProcess):
            other = psutil.Process(pid)
            if other.uids().effective == account and other.status() != psutil.STATUS_ZOMBIE:
                return
    # These tables are of our own network namespace, so a container's ports are not in them.
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, _, _, _, uid, *_ = line.split()
            if state == _LISTENING and int(uid) == account:
                host, port = local.split(":")
                yield _decode_host(host), int(port, 16)


def _decode_host(text: str) -> str:
    """Return an address from /proc/net, which has it as words in the machine's byte order."""
    digits = 2 * _WORD_BYTES
    words = (int(text[start : start + digits], 16) for start in range(0, len(text), digits))
    return str(
        ipaddress.ip_address(b"".join(w.to_bytes(_WORD_BYTES, sys.byteorder) for w in words))
    )


def _as_loopback(host: str) -> str | None:
    """Return the loopback address that reaches a socket bound to this one, if any does."""
    address = ipaddress.ip_address(host)
    if address.is_unspecified:  # Go binds both families, and IPv6 may have no loopback.
        return "127.0.0.1"
    return host if address.is_loopback else None
