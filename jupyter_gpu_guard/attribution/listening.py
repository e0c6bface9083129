"""Lists the TCP ports that are listened on, by asking Linux as ``ss`` does.

psutil reads /proc/net/tcp, for which Linux goes through every connection of the machine. That takes
10 ms where there are none, and far longer on a JupyterHub's node.
"""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Iterator

# From sock_diag(7).
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DONE, _DUMP_REQUEST, _ONLY_LISTENING = 4, 20, 3, 0x301, 1 << 10
_HEADER, _QUESTION = struct.Struct("=IHH8x"), struct.Struct("=BB2xI48x")
_ANSWER = struct.Struct("=4x2s62xI")


def listening_ports() -> dict[int, int]:
    """Return the ports of this network namespace, by the inodes of their sockets.

    It raises ``OSError`` where the system cannot say, as off Linux or in gVisor.
    """
    answers = (*_answers(socket.AF_INET), *_answers(socket.AF_INET6))
    return {inode: int.from_bytes(port, "big") for port, inode in map(_ANSWER.unpack_from, answers)}


def _answers(family: int) -> Iterator[bytes]:
    if sys.platform != "linux":
        raise OSError("Only Linux lists its sockets in this way.")
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ONLY_LISTENING)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as link:
        link.send(_HEADER.pack(_HEADER.size + len(question), _BY_FAMILY, _DUMP_REQUEST) + question)
        while batch := link.recv(2**16):
            while batch:
                length, kind, _ = _HEADER.unpack_from(batch)
                body, batch = batch[_HEADER.size : length], batch[length:]
                if kind == _BY_FAMILY:
                    yield body
                elif kind == _DONE and not any(body):  # Its body is an error's number.
                    return
                else:
                    raise OSError("Linux does not list these sockets.")
