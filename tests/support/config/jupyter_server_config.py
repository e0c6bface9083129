"""Gives each test server's kernels a loopback address of their own.

Jupyter picks a kernel's ports a moment before the kernel binds them. On a shared address, a server
that runs beside this one now and then picks the same, and the kernel dies at its start.
"""

import os

from jupyter_client.localinterfaces import local_ips

address = ".".join(map(str, (127, *(os.getpid() + 2**22).to_bytes(3, "big"))))
local_ips().append(address)
get_config().KernelManager.ip = address  # noqa: F821
