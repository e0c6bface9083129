"""Whole jobs on a fake clock, while room that was granted is lost to what nobody planned for."""

import random

import pytest
from scheduler.world import GPU, World

from jupyter_gpu_guard.scheduler.core.messages import Deny, Grant
from jupyter_gpu_guard.units import GIB

KERNELS, JOBS_EACH, SECONDS = 5, 2, 600


class Job:
    """One cell, with the requests that a guard makes for it. Its steps yield once a second."""

    def __init__(self, kernel, chance):
        self.kernel, self.guard, self.world = kernel, kernel.guard, kernel.guard.world
        self.since = self.world.tick_of_clock()
        self.pieces = [chance.randint(1, 2) for _ in range(chance.randint(2, 5))]
        self.known_peak = chance.choice([0, sum(self.pieces) - 1, *[sum(self.pieces) + 1] * 3])

    def steps(self):
        turn = yield from self._pass_gate()
        self.kernel.state, weights = "busy", self.kernel.gib
        if not isinstance(turn and turn.reply, Grant):
            turn = yield from self._ask(0, "growth")
        for piece in self.pieces:
            yield
            if not (yield from self._allocate(piece)):
                break
        self.kernel.gib, self.kernel.state, self.kernel.last_used = weights, "idle", self.world.now
        self.guard.cancel(turn)

    def _pass_gate(self):
        parked = self.world.parked
        while True:
            if self.kernel in parked:
                restore = yield from self._ask(parked[self.kernel] + self.known_peak, "restore")
                if parked[self.kernel] <= self.world.free():
                    self.kernel.gib = parked.pop(self.kernel)
                self.guard.cancel(restore)
            elif not self.known_peak:
                return None
            else:
                peak = yield from self._ask(self.known_peak, "peak")
                if self.kernel not in parked:
                    return peak
                self.guard.cancel(peak)

    def _allocate(self, gib):
        has_room = gib <= self.world.free() - self._reserved_for_others()
        while not has_room:
            allocation = yield from self._ask(gib, "allocation")
            self.guard.cancel(allocation)
            if isinstance(allocation.reply, Deny):
                return False
            has_room = gib <= self.world.free()
        self.kernel.gib += gib
        return True

    def _ask(self, gib, kind):
        asked = self.guard.ask(self.kernel, gib, kind, since=self.since)
        while not isinstance(asked.reply, Grant | Deny):
            if kind == "peak" and self.kernel in self.world.parked:
                break
            yield
        return asked

    def _reserved_for_others(self):
        status = self.guard.status
        others = (request for request in status.reserved if request.holder != self.kernel.name)
        own_users = sum(request.sizes.get(GPU, 0) for request in others)
        return (own_users + status.reserved_by_others.get(GPU, 0)) // GIB


def person(kernel, chance):
    for _ in range(JOBS_EACH):
        yield from range(chance.randint(0, 3))
        yield from Job(kernel, chance).steps()


def disturb(world, outsider, chance):
    """A program that asks nobody takes memory for good, a Hub falls silent, schedulers die."""
    if chance.random() < 0.3:
        outsider.gib += min(chance.randint(1, 4), world.free(), 8 - outsider.gib)
    if world.hub and chance.random() < (0.05 if world.hub_answers else 0.2):
        world.hub_answers = not world.hub_answers
    if chance.random() < 0.03:
        chance.choice(list(world.users.values())).start(opens_at=world.now + 1)


@pytest.mark.parametrize("hub", [False, True], ids=["one user", "hub"])
@pytest.mark.parametrize("seed", range(10))
def test_every_job_ends(hub, seed):
    chance = random.Random(seed)
    world = World(hub=hub, budget=chance.choice([None, 4]))
    guards = [world.guard(user) for user in ("abc" if hub else "aa")]
    for guard in guards:
        guard.uses_grants = False
    outsider = world.kernel("outsider", guard=guards[0], pinned=True)
    kernels = (
        world.kernel(f"k{n}", chance.randint(1, 4), guard=guards[n % len(guards)])
        for n in range(KERNELS)
    )
    people = [person(kernel, chance) for kernel in kernels]

    for _ in range(SECONDS):
        if not (people := [one for one in people if next(one, "done") != "done"]):
            break
        disturb(world, outsider, chance)
        world.wait(1)

    assert not people, world.log[-10:]
