"""Takes a kernel through the states of parking, with its gate closed for as long as it is away."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..actions.measure import measure
from ..actions.request import Order
from ..actions.under_way import UnderWay
from ..concurrency import Tasks
from ..kernels.kernel import Kernel
from ..kernels.launch import Event, Launch
from ..kernels.park_state import ParkState
from ..kernels.registry import KernelRegistry
from ..model import Outcome, RefusedError
from ..waiting.tickets import Tickets
from .method import ParkMethod

_OPEN_GATE_SECONDS = 5


class Parking:
    def __init__(
        self,
        method: ParkMethod,
        registry: KernelRegistry,
        tickets: Tickets,
        under_way: UnderWay,
        tasks: Tasks,
    ) -> None:
        self._method = method
        self._registry = registry
        self._tickets = tickets
        self._under_way = under_way
        self._tasks = tasks
        registry.events.connect(self._on_event)

    async def park(self, order: Order) -> Outcome:
        holder, method = order.holder, self._method
        launch = self._registry.launch_of(holder.id)
        kernel = self._registry.kernels[holder.kernel_id or ""]
        await method.prepare(launch, order)
        launch.move(ParkState("parking"))
        reached = ParkState("running")
        try:
            await launch.agent.work("close_gate")
            report = partial(self._under_way.report, holder.id, "park")
            reached = await method.park(kernel, launch, order, report)
        finally:
            await self._arrive(launch, reached)
        if reached.trouble:
            raise RefusedError("failed", f"{holder.label} was not parked. {reached.trouble}")
        return await measure(order, f"Parked {holder.label}{method.caveat(order)}.", vacates=True)

    async def resume(self, order: Order) -> Outcome:
        launch = self._registry.launch_of(order.holder.id)
        reached = launch.park
        async with self._tickets.restoring(launch, reached.needs, order.before) as may_go:
            if may_go:
                launch.move(replace(reached, phase="resuming", trouble=None))
                try:
                    reached = await self._method.resume(launch)
                    await order.read()  # Or it would be seen running with no memory.
                finally:
                    await self._arrive(launch, reached)
        if reached.phase == "running":
            return Outcome(0, f"Resumed {order.holder.label}.")
        not_resumed = f"{order.holder.label} was not resumed."
        if may_go and reached.trouble:
            raise RefusedError("failed", f"{not_resumed} {reached.trouble}")
        raise RefusedError("no_room", f"{not_resumed} Its room has been taken, so it stays parked.")

    async def _arrive(self, launch: Launch, reached: ParkState) -> None:
        launch.move(reached if reached.is_away else ParkState("running"))
        if launch.ended or not reached.is_away:
            self._tasks.start(self._method.forget(launch))
            # The request stays queued for a kernel that is slow to answer.
            with suppress(RefusedError):
                await launch.agent.work("open_gate", within=_OPEN_GATE_SECONDS)

    def _on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        if event == "ended" and launch.park.is_away:
            self._tasks.start(self._method.forget(launch))
