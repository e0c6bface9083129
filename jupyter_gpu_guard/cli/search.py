"""Asks the scheduler for a command's room, and makes room for it where that was asked for."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial

from msgspec import structs

from ..allowed import for_automatic_action
from ..attribution.snapshot import Snapshot
from ..concurrency import in_thread
from ..diagnosis.waiting import describe_holder
from ..driver.visible_devices import allowed_gpus, selection_environment
from ..identity import identity_of
from ..model import Action, GoneError, Gpu, Holder, RefusedError, Remedy, State
from ..scheduler.client import Pending, command_client, new_request
from ..scheduler.core.messages import Deny, Evict, Grant, Holding, Obstacle, Outcome
from ..scheduler.options import ACTIONS, methods_of, options_of, steps_for, why_kept
from ..scheduler.reports import holding_of, read_host_ram, report_of
from ..scheduler.wording import describe_wait
from ..units import format_bytes
from .machine import Machine
from .options import check_need
from .overview import with_holders
from .size import Size
from .table import command_for
from .terminal import print_finding, say

_READ_SECONDS = 0.7
_LONGEST_SILENCE_SECONDS = 60
_HOLDERS_NAMED = 5


class NoRoomError(Exception):
    """The command cannot be given the room that it needs."""


class Search:
    """One command's search for room. It may take ``actions`` on idle kernels to make some."""

    def __init__(
        self,
        machine: Machine,
        label: str,
        holder: str,
        size: Size,
        actions: tuple[Action, ...],
        wait: bool,
    ) -> None:
        """``holder`` is the id under which the command will use its room, if it takes turns."""
        self._machine, self._label, self._size = machine, label, size
        self._holder, self._actions, self._wait = holder, actions, wait
        self._client = command_client()
        self._client.evict = self._evict
        self._state = State("unavailable")
        #: The machine is for one thread at a time.
        self._machine_is_used = asyncio.Lock()
        self._evicted: set[str] = set()
        self._next_progress_at = -math.inf
        self._silence_seconds = 0.5
        self._progress = ""

    async def find_room(self) -> dict[str, str]:
        """Return the variables that put a command on a GPU whose room is now reserved for it."""
        with closing(self._client):
            self._client.start()
            pending: Pending | None = None
            while pending is None or pending.is_waiting:
                began_at, snapshot = time.monotonic(), await self._read()
                sizes = {gpu.uuid: self._size.on(gpu) for gpu in self._candidates(self._state)}
                if pending is None and not sizes:
                    await asyncio.sleep(_READ_SECONDS)
                    continue
                if pending is None:
                    terms = {
                        "holder": self._holder,
                        "process": identity_of(os.getpid()),
                        "timeout": None if self._wait else 0,
                    }
                    pending = self._client.submit(
                        new_request("command", sizes, self._label, **terms)
                    )
                elif sizes and pending.is_waiting:
                    pending.update(sizes=sizes)
                report = report_of(snapshot, self._client.status, self._describe)
                self._client.report(structs.replace(report, ram=read_host_ram()), began_at)
                await self._client.wait_for_news(pending, _READ_SECONDS)
                if self._wait and isinstance(pending.reply, Obstacle):
                    self._say_progress(pending.reply)
                async with self._machine_is_used:  # An eviction under way says what it freed.
                    if isinstance(pending.reply, Grant) and not pending.is_reserved:
                        pending.renew()  # Its room has lapsed while this process was stopped.
            return self._outcome(pending)

    async def _read(self) -> Snapshot:
        async with self._machine_is_used:
            overview = await in_thread(self._machine.read)
        # Its own reading of the GPUs is the latest, and the servers know the holders best.
        self._state = with_holders(overview.local.state, overview.state.holders)
        return replace(overview.local, state=self._state)

    def _describe(self, holder: Holder, gpu: Gpu) -> Holding:
        options = options_of(holder, gpu, methods_of(holder, self._actions))
        return structs.replace(holding_of(holder, gpu), options=options)

    def _outcome(self, pending: Pending) -> dict[str, str]:
        reply = pending.reply
        if not isinstance(reply, Grant):
            assert isinstance(reply, Deny)
            self._name_holders(reply)
            raise NoRoomError(f"No GPU has {self._size} free. {self._hint(reply)}")
        for evict in reply.evictions:
            if evict.id not in self._evicted and evict.holder.label:
                say(f"{evict.holder.label} takes turns, and has made room.", stderr=True)
        (gpu,) = (gpu for gpu in self._state.gpus if gpu.uuid in reply.sizes)
        say(f"Running on GPU {gpu.index}, which has {_free(gpu)}.", stderr=True)
        return selection_environment([gpu], self._state.gpus, os.environ)

    def _candidates(self, state: State) -> list[Gpu]:
        if state.problem:
            if self._wait and state.problem.cause == "driver_hung":
                return []
            print_finding(state.problem, stderr=True)
            raise NoRoomError("The command was not run.")
        allowed = allowed_gpus(state.gpus, os.environ)
        if not allowed:
            raise NoRoomError("CUDA_VISIBLE_DEVICES leaves no GPU that is sure to be usable.")
        usable = [gpu for gpu in allowed if not gpu.problem and gpu.total_bytes]
        if not usable:
            raise NoRoomError("No usable GPU reports its memory. See `jupyter gpu-guard doctor`.")
        check_need(self._size, usable)
        return [gpu for gpu in usable if self._size.on(gpu) <= (gpu.total_bytes or 0)]

    async def _evict(self, evict: Evict) -> Outcome:
        """Carry out an eviction that ``--release`` or ``--park`` has allowed."""
        action, method = ACTIONS[evict.method]
        body = {"caches_only": True, **({"method": method} if method else {})}
        self._evicted.add(evict.id)
        async with self._machine_is_used:
            holder = self._state.holder(evict.holder.id)
            if holder is None or evict.method not in methods_of(holder, self._actions):
                return "busy"
            try:
                outcome = await in_thread(partial(self._machine.act, holder, action, **body))
            except (RefusedError, GoneError) as error:
                say(f"Could not {action} {holder.label}: {error}", stderr=True)
                return "refused"
        say(outcome.message, stderr=True)
        return "done"

    def _name_holders(self, obstacle: Obstacle) -> None:
        """Say who holds the GPUs, what is reserved, and who came first."""
        state, status = self._state, self._client.status
        for gpu in self._candidates(state):
            exclusive = ", and takes one process at a time" if gpu.exclusive else ""
            say(f"GPU {gpu.index} has {_free(gpu)}{exclusive}.", stderr=True)
            for holder in state.rivals_on(gpu, None)[:_HOLDERS_NAMED]:
                say(f"  {describe_holder(holder, gpu, datetime.now(timezone.utc))}.", stderr=True)
                for line in self._why_it_stays(holder):
                    say(f"    {line}", stderr=True)
        for request in status.reserved:
            if size := request.sizes.get(obstacle.gpu or ""):
                say(f"{format_bytes(size)} is reserved for {request.label}.", stderr=True)
        for request, queued in status.waiting:
            if queued.gpu == obstacle.gpu and (queued.place or math.inf) < (obstacle.place or 0):
                size_text = format_bytes(max(request.sizes.values()))
                say(f"{request.label} waits for {size_text}, and came first.", stderr=True)

    def _why_it_stays(self, holder: Holder) -> Iterator[str]:
        """Yield why an idle kernel was not parked, and how to consent if only that is missing."""
        kernel = for_automatic_action(holder).kernel
        if kernel is None or holder.state != "idle":
            return
        if why := kernel.why_kept or ("park" in self._actions and why_kept(holder)):
            yield why
        if kernel.needs_park_consent and not kernel.park_methods and not kernel.background_work:
            command = command_for(Remedy("park", "", holder.id, method="driver"), self._state)
            yield f"This says what the driver's parking risks, asks, and parks it: {command}"

    def _hint(self, denial: Deny) -> str:
        """Return the options that would have made room."""

        def would_help(action: Action, gpu: Gpu) -> bool:
            lacking = self._size.on(gpu) - (gpu.free_bytes or 0)
            shortfall = denial.shortfall if gpu.uuid == denial.gpu else lacking
            rivals = [h for h in self._state.rivals_on(gpu, None) if h.kind != "desktop"]
            return bool(steps_for(gpu, rivals, (*self._actions, action), shortfall))

        untried: list[Action] = ["release", "park"]
        options = [
            f"--{action}"
            for action in untried
            if action not in self._actions
            if any(would_help(action, gpu) for gpu in self._candidates(self._state))
        ]
        return f"Try {' or '.join([*options, '--wait'])}."

    def _say_progress(self, obstacle: Obstacle) -> None:
        """Say what it waits for, ever more rarely, so that a night of it does not fill a log."""
        if obstacle.reason in ("reading", "evicting"):
            return
        gpu = self._state.gpu(obstacle.gpu or "")
        news = describe_wait(obstacle, self._client.status.reserved, gpu)
        if news != self._progress and time.monotonic() >= self._next_progress_at:
            if not self._progress:
                self._name_holders(obstacle)
            say(f"Waiting for {self._size}: {news}", stderr=True)
            self._progress, self._next_progress_at = news, time.monotonic() + self._silence_seconds
            self._silence_seconds = min(2 * self._silence_seconds, _LONGEST_SILENCE_SECONDS)


def _free(gpu: Gpu) -> str:
    return f"{format_bytes(gpu.free_bytes)} free"
