"""A guard is given its kernels, and needs no Jupyter server for them."""

import asyncio
import logging
from pathlib import Path

from jupyter_client.manager import start_new_async_kernel
from support.cells import hold
from support.server import private_environment

from jupyter_gpu_guard.actions.request import ActionRequest
from jupyter_gpu_guard.guard import Guard
from jupyter_gpu_guard.kernels.source import Listing
from jupyter_gpu_guard.settings import GpuGuardSettings
from jupyter_gpu_guard.units import GIB


class OneKernel:
    def __init__(self, manager):
        self.manager = manager

    def notebook_at(self, api_path):
        return Path(api_path)

    async def listings(self):
        pid, connection = self.manager.provisioner.pid, self.manager.get_connection_info()
        return [Listing("only", pid, connection=connection, paths=("night.ipynb",))]

    def terminals(self):
        return ()


async def release_without_a_server():
    manager, client = await start_new_async_kernel()
    guard = Guard(OneKernel(manager), GpuGuardSettings(), logging.getLogger(), lambda *_: None)
    try:
        await client.execute_interactive(hold(1, cache=2), timeout=60)
        ready = []
        while not ready:
            await asyncio.sleep(0.1)
            ready = [h for h in (await guard.state()).holders if "release" in h.actions]
        return await guard.dispatcher.act(ready[0].id, "release", ActionRequest())
    finally:
        guard.close()
        client.stop_channels()
        await manager.shutdown_kernel(now=True)


def test_it_finds_and_releases_a_kernel(simulator, tmp_path, monkeypatch):
    for name, value in private_environment(tmp_path, simulator).items():
        monkeypatch.setenv(name, value)
    outcome = asyncio.run(asyncio.wait_for(release_without_a_server(), 100))
    assert (outcome.freed_bytes, outcome.message[:21]) == (2 * GIB, "Released night.ipynb.")
