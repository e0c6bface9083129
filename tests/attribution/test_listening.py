"""Which ports a process listens on, asked of the real system."""

import os
import socket
from contextlib import ExitStack

import psutil
import pytest

from jupyter_gpu_guard.attribution import ports
from jupyter_gpu_guard.attribution.listening import listening_ports
from jupyter_gpu_guard.attribution.processes import ProcessTable


def test_all_that_listen_are_listed_however_many():
    with ExitStack() as sockets:
        # More than one of Linux's answers holds.
        servers = [
            sockets.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(400)
        ]
        client = sockets.enter_context(socket.create_connection(servers[0].getsockname()))

        listed = listening_ports()

        found = [listed.get(os.fstat(one.fileno()).st_ino) for one in (client, *servers)]
        assert found == [None, *(server.getsockname()[1] for server in servers)]


@pytest.mark.parametrize("has_sock_diag", [True, False], ids=["Linux", "gVisor"])
def test_a_port_beyond_a_kernels_own_is_noticed(monkeypatch, has_sock_diag):
    if not has_sock_diag:
        monkeypatch.setattr("jupyter_gpu_guard.attribution.listening._NETLINK_SOCK_DIAG", 99)
    listeners, members = ports.Listeners(), {"k": [ProcessTable().verify(os.getpid())]}
    connections = psutil.Process().net_connections("tcp")
    own = len({c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN})

    def serving():
        return listeners.among({"k": (own, 0)}, members, scrutinize=["k"])

    with socket.socket() as app:
        app.bind(("127.0.0.1", 0))
        assert not serving()
        app.listen()
        assert serving() == {"k"}
