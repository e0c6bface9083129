"""Remembers how much each notebook needs, for its next start."""

from __future__ import annotations

from ..attribution.survey import Snapshot
from ..kernels.kernel import Kernel
from ..kernels.launch import Event, Launch
from ..kernels.registry import KernelRegistry
from ..monitor.monitor import Monitor

# A smaller rise is not worth a write.
_RISE = 1.05


class PeakMemory:
    def __init__(self, registry: KernelRegistry, monitor: Monitor) -> None:
        self._registry = registry
        self._by_launch: dict[str, int] = {}
        registry.events.connect(self.on_event)
        monitor.readings.connect(self.on_reading)

    def on_reading(self, snapshot: Snapshot) -> None:
        for holder in snapshot.state.holders:
            kernel = self._registry.kernels.get(holder.kernel_id) if holder.kernel_id else None
            if not kernel or not holder.usage or holder.id != kernel.holder_id:
                continue
            # A pool that was taken up front says how big the card is, not what was needed.
            needed = None if holder.memory and holder.memory.preallocated else holder.usage
            peak = max((usage.bytes or 0 for usage in needed or ()), default=0)
            peak = self._by_launch[holder.id] = max(peak, self._by_launch.get(holder.id, 0))
            if not kernel.choices.used_gpu or peak > _RISE * (kernel.choices.peak_bytes or 0):
                self._store(kernel, max(peak, kernel.choices.peak_bytes or 0))

    def on_event(self, kernel: Kernel, launch: Launch, event: Event) -> None:
        peak = self._by_launch.pop(launch.id, None) if event == "ended" else None
        # A run that failed never showed what it needed, so it cannot lower the figure.
        if peak is not None and not (launch.cells.last_error or launch.returncode):
            self._store(kernel, peak)

    def _store(self, kernel: Kernel, peak: int) -> None:
        self._registry.remember(kernel, {"used_gpu": True, "peak_bytes": peak or None})
