"""Who would give way on a GPU, and how: gentlest first, least recently used first, and no more
than is needed. Nobody at all, if it would not be enough.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from ..allowed import is_spared
from ..model import Action, Gpu, Holder


@dataclass(frozen=True)
class Step:
    holder: Holder
    action: Action
    #: About what it frees on the GPU in question.
    gain: int


def may_give_way(holder: Holder, action: Action, *, asked: bool = False) -> bool:
    """``asked`` means that a person will see the holder's name, and decide."""
    return holder.state == "idle" and action in holder.actions and (asked or not is_spared(holder))


class Ways:
    """What each of a GPU's holders could give, by some of these actions."""

    def __init__(
        self,
        gpu: Gpu,
        holders: Iterable[Holder],
        actions: Sequence[Action],
        *,
        asked: bool = False,
        ruled_out: Container[tuple[str, Action]] = (),
    ) -> None:
        self._gpu = gpu
        self._holders = sorted(holders, key=_last_used)
        self._releases: dict[str, Step] = {}
        #: For each holder, the other action that frees most.
        self._removals: dict[str, Step] = {}
        for holder in self._holders:
            for action in actions:
                if (
                    may_give_way(holder, action, asked=asked)
                    and (holder.id, action) not in ruled_out
                ):
                    known = self._releases if action == "release" else self._removals
                    gain = _gain(holder, action, gpu, asked)
                    if gain > (known[holder.id].gain if holder.id in known else 0):
                        known[holder.id] = Step(holder, action, gain)
        self._releasable = sum(step.gain for step in self._releases.values())
        self._most = self._releasable + sum(map(self._beyond_release, self._removals.values()))

    def enough_for(self, shortfall: int) -> tuple[Step, ...]:
        if self._gpu.exclusive:  # A context is all that it takes to block it.
            steps = tuple(self._removals.values())
            return steps if len(steps) == len(self._holders) else ()
        if not 0 < shortfall <= self._most:
            return ()
        removals = _just_enough(
            [(step, self._beyond_release(step)) for step in self._removals.values()],
            shortfall - self._releasable,
        )
        removed = {step.holder.id for step in removals}
        releases = _just_enough(
            [(step, step.gain) for key, step in self._releases.items() if key not in removed],
            shortfall - sum(step.gain for step in removals),
        )
        return (*releases, *removals)

    def _beyond_release(self, removal: Step) -> int:
        release = self._releases.get(removal.holder.id)
        return max(removal.gain - (release.gain if release else 0), 0)


def _just_enough(gains: Iterable[tuple[Step, int]], shortfall: int) -> list[Step]:
    """The first steps that cover it, less those that a later one has made needless."""
    taken = []
    for step, gain in gains:
        if shortfall <= 0:
            break
        taken.append((step, gain))
        shortfall -= gain
    needed: list[Step] = []
    for step, gain in reversed(taken):
        if shortfall + gain <= 0:
            shortfall += gain
        else:
            needed.append(step)
    return needed[::-1]


def _gain(holder: Holder, action: Action, gpu: Gpu, asked: bool) -> int:
    if action == "end" and holder.kind == "kernel":
        return sum(job.bytes_on(gpu.uuid) for job in holder.jobs)
    # Another program's kernel cannot say what it would give back, and trying costs nothing.
    if action != "release" or holder.kind == "process":
        return size_at_most(holder, gpu)
    if holder.memory is None:
        return 0
    # Only a release that a person asks of that kernel lets go of a traceback.
    return (
        (holder.memory.releasable_on(gpu.uuid) or 0) if asked else holder.memory.cache_on(gpu.uuid)
    )


def size_at_most(holder: Holder, gpu: Gpu) -> int:
    """Where the driver gives no figure, whatever is unattributed may be this holder's."""
    unsized = any(usage.basis != "driver" for usage in holder.usage if usage.gpu == gpu.uuid)
    return holder.bytes_on(gpu.uuid) + ((gpu.unattributed_bytes or 0) if unsized else 0)


def _last_used(holder: Holder) -> float:
    return holder.idle_since.timestamp() if holder.idle_since else math.inf
