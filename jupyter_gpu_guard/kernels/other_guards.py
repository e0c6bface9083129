"""Shows the outside kernels that belong to other guards, and forwards requests about them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..attribution.snapshot import Snapshot, biggest_first
from ..concurrency import in_thread
from ..model import BadRequestError, GoneError, Holder, RefusedError, State
from . import ownership

if TYPE_CHECKING:
    from ..servers import Server


class OtherGuards:
    """The outside kernels of the user's other guards, as those last described them."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._kernels: dict[str, tuple[Server, Holder]] = {}

    async def refresh(self) -> None:
        """Ask the other guards for their outside kernels."""
        before, self._kernels = self._kernels, await in_thread(_ask_all)
        if before != self._kernels:
            self._changed()

    async def have(self, holder_id: str) -> bool:
        """Return whether another guard has that holder."""
        if holder_id.startswith("process-"):
            await self.refresh()
        return holder_id in self._kernels

    async def forward(self, holder_id: str, method: str, path: str, content: bytes) -> Any:
        """Send an API request to the guard that has the holder, and return its answer."""
        server, _ = self._kernels[holder_id]
        body = None if method == "get" else content or b"{}"
        try:
            return await in_thread(partial(server.call, method.upper(), path, body))
        except RefusedError as refusal:
            if refusal.reason == "bad_request":
                raise BadRequestError(refusal.message) from None
            raise
        finally:
            await self.refresh()

    def view(self, snapshot: Snapshot) -> State:
        """Describe those holders as their guards do. The sizes stay ours, so that they add up."""
        state = snapshot.state
        if not self._kernels:
            return state
        holders = {holder.id: holder for holder in state.holders}
        for key, (_, theirs) in self._kernels.items():
            own = holders.get(key) or Holder(key, "process", "", bytes=0)
            if own.kernel is None and (own.usage or not theirs.usage):
                holders[key] = replace(theirs, usage=own.usage, bytes=own.bytes, pids=own.pids)
        return replace(state, holders=biggest_first(list(holders.values())))


def _ask_all() -> dict[str, tuple[Server, Holder]]:
    if not (pids := set(ownership.guards().values()) - {None, os.getpid()}):
        return {}
    from ..servers import running_servers  # Slow to import, and seldom needed.

    kernels = {}
    for server in (server for server in running_servers() if server.pid in pids):
        with suppress(RefusedError, GoneError):
            for holder in server.read(State, "GET", "state?background").holders:
                traits = holder.kernel
                if traits and "outside" in holder.reach and not traits.guarded_elsewhere:
                    seen = replace(holder, kernel=replace(traits, guarded_elsewhere=True))
                    kernels[holder.id] = server, seen
    return kernels
