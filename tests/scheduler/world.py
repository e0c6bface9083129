"""Schedulers with clients and GPUs around them, on a clock that the test moves.

Every message is encoded, and waits in ``World.wire`` until the test lets it arrive.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from jupyter_gpu_guard.hub.service.fair_share import FairShare
from jupyter_gpu_guard.hub.service.ledger import Ledger
from jupyter_gpu_guard.hub.service.scheduling import Scheduling
from jupyter_gpu_guard.scheduler.core import messages as m
from jupyter_gpu_guard.scheduler.core.events import Connected, Disconnected, Received, Send, Tick
from jupyter_gpu_guard.scheduler.core.scheduler import Scheduler
from jupyter_gpu_guard.scheduler.core.state import SchedulerState
from jupyter_gpu_guard.scheduler.wording import describe_decision
from jupyter_gpu_guard.units import GIB

GPUS, TOTAL = ("GPU-0", "GPU-1"), 24
GPU = GPUS[0]
_DECODER = msgspec.json.Decoder(m.Up | m.Down)
_numbers = itertools.count()


@dataclass(eq=False)
class Kernel:
    """Its sizes are in GiB."""

    name: str
    guard: "Guard"
    gib: int = 0
    cache: int = 0
    state: str = "idle"
    last_used: float = 0
    pinned: bool = False
    gpu: str = GPU
    is_evicting: bool = False

    def holding(self, reader):
        is_own = reader is self.guard
        options = []
        if is_own and self.state == "idle" and not self.pinned:
            options += [m.Option("release", self.cache * GIB)] if self.cache else []
            live = (self.gib - self.cache) * GIB
            options += [m.Option("tensors", self.gib * GIB, live)] if reader.takes_turns else []
        is_other_user = reader.user is not self.guard.user
        return m.Holding(
            self.name,
            self.gib * GIB,
            "unknown" if is_other_user else self.state,
            self.name,
            last_used=self.last_used,
            options=tuple(options),
            doing=f"is {self.state}",
            why_kept="It is pinned." if self.pinned else "",
            is_own=is_own,
            is_evicting=is_own and self.is_evicting,
            is_other_user=is_other_user,
        )

    def ask(self, gib, kind="cell", **fields):
        """Make a request, and let all that follows from it happen."""
        request = self.guard.ask(self, gib, kind, **fields)
        self.guard.world.settle()
        return request


@dataclass(eq=False)
class Asked:
    request: m.Request
    kernel: Kernel
    reply: m.Reply | None = None
    granted_at: float | None = None

    @property
    def reason(self):
        return getattr(self.reply, "reason", None)

    @property
    def outcome(self):
        return type(self.reply).__name__, self.reason


class Guard:
    """A client that is honest, and uses what it is granted, until a test says otherwise."""

    def __init__(self, user, takes_turns):
        self.user, self.world, self.takes_turns = user, user.world, takes_turns
        self.answers = self.obeys = self.uses_grants = True
        self.claimed_free = None
        self.asked, self.heard = {}, []
        self._evicted = {}
        self.connect()

    def connect(self):
        self.status, self.number = m.Status(), self.user.connect(self.receive)
        self.repeat()

    def send(self, message):
        self.user.send(self.number, message)

    def repeat(self):
        self.report()
        for asked in self.asked.values():
            self.send(asked.request)

    def report(self):
        world = self.world
        readings = tuple(
            m.Reading(
                gpu,
                (world.free(gpu) if self.claimed_free is None else self.claimed_free) * GIB,
                holdings=tuple(k.holding(self) for k in world.kernels if k.gpu == gpu and k.gib),
            )
            for gpu in GPUS
        )
        ram = m.HostRam(*[world.ram * GIB] * 4)
        parked = {k.name: gib * GIB for k, gib in world.parked.items() if k.guard is self}
        self.send(m.Report(self.status.poll, GPUS, readings, self.takes_turns, ram, parked))

    def ask(self, kernel, gib, kind, gpus=None, **fields):
        sizes = dict.fromkeys(gpus or [kernel.gpu], gib * GIB)
        fields = {"since": self.world.tick_of_clock(), "holder": kernel.name} | fields
        request = m.Request(f"r{next(_numbers)}", kind, sizes, label=kernel.name, **fields)
        asked = self.asked[request.id] = Asked(request, kernel)
        self.send(request)
        return asked

    def cancel(self, asked):
        self.asked.pop(asked.request.id, None)
        self.send(m.Cancel(asked.request.id))

    def use(self, asked):
        kernel = asked.kernel
        if asked.request.kind in ("growth", "share"):
            return
        if asked.request.kind != "estimate":
            for gpu, size in asked.reply.sizes.items():
                assert kernel.gpu == gpu or not kernel.gib
                kernel.gpu, kernel.gib = gpu, kernel.gib + size // GIB
            kernel.state, kernel.last_used = "busy", self.world.now
            self.world.parked.pop(kernel, None)
            self.world.story.append(f"{kernel.name} ran")
        self.cancel(asked)

    def receive(self, message):
        if not self.answers:
            return
        self.heard.append(message)
        if isinstance(message, m.Status):
            is_news = message.poll > self.status.poll
            self.status = message if message.poll >= self.status.poll else self.status
            if is_news:
                self.report()
        elif isinstance(message, m.Evict):
            if self.obeys:
                outcome = self._evicted.get(message.id) or self._evict(message)
                self._evicted[message.id] = outcome
                self.send(m.Evicted(message.id, outcome))
        elif (asked := self.asked.get(message.id)) is None:
            self.send(m.Cancel(message.id))
        elif not isinstance(asked.reply, m.Grant | m.Deny) or type(message) is type(asked.reply):
            asked.reply = message
            if isinstance(message, m.Grant):
                asked.request = replace(asked.request, sizes=message.sizes, granted=True)
                asked.granted_at = asked.granted_at or self.world.now
                if self.uses_grants:
                    self.use(asked)
            elif isinstance(message, m.Deny):
                self.cancel(asked)

    def _evict(self, evict):
        kernel = next(k for k in self.world.kernels if k.name == evict.holder.id)
        if evict.method not in [option.method for option in kernel.holding(self).options]:
            return "busy"
        if evict.method == "tensors":
            self.world.parked[kernel] = kernel.gib - kernel.cache
        kernel.gib -= kernel.cache if evict.method == "release" else kernel.gib
        kernel.cache = 0
        done = "released" if evict.method == "release" else "parked"
        self.world.story.append(f"{kernel.name} {done}")
        return "done"


class User:
    """One user's scheduler, and on a Hub its connection to the Hub's."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.guards, self.hub_number = [], None
        self.start()

    def start(self, opens_at=0, reconnect=True):
        """Start a scheduler, in place of one that has died with all of its connections."""
        self.scheduler, self._receivers = Scheduler(state=SchedulerState(opens_at)), {}
        if self.world.hub:
            self.connect_to_hub()
        for guard in self.guards if reconnect else ():
            guard.connect()

    def connect_to_hub(self):
        world, hub = self.world, self.world.hub
        if self.hub_number is not None and self.uplink in self._receivers:
            self.disconnect(self.uplink)
        uplink = self.uplink = next(_numbers)

        def down(message):
            if message and world.hub_answers:
                self.send(uplink, message)

        number = self.hub_number = hub.connect(self.name, "", world.now, down)
        self._receivers[uplink] = lambda message: world.hub_answers and hub.receive(number, message)
        self.handle(Connected(uplink, is_uplink=True))

    def connect(self, receive):
        self._receivers[number := next(_numbers)] = receive
        self.handle(Connected(number, self.world.now))
        return number

    def disconnect(self, number):
        del self._receivers[number]
        self.handle(Disconnected(number))

    def send(self, number, message):
        def arrive(message):
            if number in self._receivers:
                self.handle(Received(number, message))

        self.world.post(arrive, message)

    def handle(self, event):
        for command in self.scheduler.handle(event, self.world.now):
            self.world.watch(self, command)
            if not isinstance(command, Send):
                self.world.log.append(describe_decision(command))
            elif command.connection in self._receivers:
                self.world.post(self._arrival_at(command.connection), command.message)

    def _arrival_at(self, number):
        return lambda message: number in self._receivers and self._receivers[number](message)


class World:
    """With ``hub``, each user has a scheduler of their own below the Hub's."""

    def __init__(self, *, hub=False, budget=None, anonymize=False, take_turns=True, ram=1000):
        self.now, self.ram = 0.0, ram
        self.kernels, self.wire, self.story, self.log = [], [], [], []
        self.users, self.parked = {}, {}
        self.watch = lambda user, command: None
        self.hub, self.hub_answers = None, True
        if hub:
            self.ledger = Ledger(lambda: self.now)
            self._policy = {"is_over_budget": self._over(budget), "anonymize": anonymize}
            self._policy["take_turns"] = take_turns
            self.start_hub()
        self.now += 1000

    def start_hub(self):
        self.hub = Scheduling(FairShare(self.ledger, **self._policy), lambda: self.now)
        for user in self.users.values():
            user.connect_to_hub()

    def _over(self, budget):
        def is_over(name):
            held = sum(kernel.gib for kernel in self.kernels if kernel.guard.user.name == name)
            return budget is not None and held > budget

        return is_over

    def tick_of_clock(self):
        self.now += 0.001
        return self.now

    def free(self, gpu=GPU):
        return TOTAL - sum(kernel.gib for kernel in self.kernels if kernel.gpu == gpu)

    def guard(self, user="user", *, takes_turns=True):
        if user not in self.users:
            self.users[user] = User(self, user)
        self.users[user].guards.append(guard := Guard(self.users[user], takes_turns))
        return guard

    def kernel(self, name, gib=0, state="idle", *, guard=None, idle_hours=1, **fields):
        """Unless it is given a guard it gets one of its own, and on a Hub a user of its name."""
        guard = guard or self.guard(name if self.hub else "user")
        last_used = self.now - 3600 * idle_hours
        kernel = Kernel(name, guard, gib, state=state, last_used=last_used, **fields)
        self.kernels.append(kernel)
        self.settle()
        return kernel

    def post(self, arrive, message):
        self.wire.append((arrive, msgspec.json.encode(message)))

    def deliver(self, index=0):
        arrive, text = self.wire.pop(index)
        arrive(_DECODER.decode(text))

    def settle(self):
        """Let every message arrive, and fail if the talk never ends."""
        for _ in range(5000):
            if not self.wire:
                return
            self.deliver()
        raise AssertionError(f"It goes round in circles: {[text for _, text in self.wire[:5]]}")

    def wait(self, seconds, step=1):
        """Let time pass, in which the clients repeat themselves and nothing is lost."""
        for _ in range(0, seconds, step):
            self.now += step
            for user in self.users.values():
                for guard in (guard for guard in user.guards if guard.answers):
                    guard.repeat()
            self.settle()
            for user in self.users.values():
                user.handle(Tick())
            if self.hub and self.hub_answers:
                self.hub.tick()
            self.settle()


def unused_grants(user):
    """Return what a user's guards have been granted and have yet to use, by GPU."""
    unused = defaultdict(int)
    for asked in (asked for guard in user.guards for asked in guard.asked.values()):
        if isinstance(asked.reply, m.Grant) and asked.request.has_place:
            for gpu, size in asked.reply.sizes.items():
                unused[gpu] += size
    return unused
