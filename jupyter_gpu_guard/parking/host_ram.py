"""Host RAM for the parks that are under way, so that two do not count on the same."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..concurrency import in_thread
from ..diagnosis.host import host_memory
from ..model import RefusedError
from ..units import format_bytes


class HostRam:
    def __init__(self) -> None:
        self._reserved = 0

    @asynccontextmanager
    async def reserved(self, size: int) -> AsyncIterator[None]:
        """Within the cgroup's limit, until the copy has ended and so shows as used."""
        host = await in_thread(host_memory)
        if host.bytes_for_parks - self._reserved < size:
            available = max(host.available_bytes - self._reserved, 0)
            sizes = f"{format_bytes(size)} of RAM, and {format_bytes(available)} is available"
            raise RefusedError("no_host_memory", f"Parking needs over {sizes}.")
        self._reserved += size
        try:
            yield
        finally:
            self._reserved -= size
