"""The scheduler's state with its indexes, and the commands that the present event has led to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .events import Command, Decided, Send
from .messages import LEASE_SECONDS, Cancel, Down, Evict, Evicted, Obstacle, Reply
from .picture import Picture
from .policy import Policy
from .state import Connection, Entry, SchedulerState


class Context:
    """What all parts of one scheduler share."""

    def __init__(self, state: SchedulerState, policy: Policy) -> None:
        self.state, self.policy = state, policy
        self.now = 0.0
        self.commands: list[Command] = []
        #: The GPUs whose queues have to be planned again. A dict, so that a replay is exact.
        self.changed: dict[str, None] = {}
        #: The GPUs whose clients have to hear of a change that needs no new plan.
        self.to_tell: dict[str, None] = {}
        self._pictures: dict[str, Picture | None] = {}
        self._seen_by: dict[str, dict[int, Connection]] = defaultdict(dict)
        for connection in state.connections.values():
            self.index(connection)

    def send(self, connection: int, message: Down) -> None:
        """Send a message to a client, unless it has gone."""
        if reader := self.state.connections.get(connection):
            self.commands.append(Send(connection, self.policy.as_told(message, reader)))

    def log(self, entry: Entry, decision: Reply | Evict | Evicted | Cancel) -> None:
        """Record what has become of a request."""
        user = self.state.connections[entry.connection].user
        gpus = [decision.gpu] if isinstance(decision, Obstacle) else list(entry.request.sizes)
        picture = self.picture(gpus[0]) if len(gpus) == 1 and gpus[0] else None
        index = picture.totals.reading.index if picture else None
        waited = self.now - entry.arrived_at
        self.commands.append(Decided(entry.request, decision, waited, user, index))

    def touch(self, gpus: Iterable[str], *, forget_pictures: bool = False) -> None:
        """Have these GPUs' queues planned again."""
        touched = dict.fromkeys(gpus)
        self.changed |= touched
        if forget_pictures:
            for gpu in touched:
                self._pictures.pop(gpu, None)

    def poll(self, gpus: Iterable[str]) -> int:
        """Ask for new readings of these GPUs, and return the number that those will carry.

        Their queues are planned again when those come.
        """
        self.state.poll += 1
        for gpu in gpus:
            self.state.polls[gpu], self.to_tell[gpu] = self.state.poll, None
        return self.state.poll

    def in_order(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return requests in the order of the queue."""
        rank, connections = self.policy.rank, self.state.connections
        return sorted(entries, key=lambda entry: rank(entry, connections[entry.connection]))

    def picture(self, gpu: str) -> Picture | None:
        """Return what is known of a GPU."""
        if gpu not in self._pictures:
            seen_by = self.seen_by(gpu)
            self._pictures[gpu] = Picture.of(gpu, seen_by, self.state, self.policy, self.now)
        return self._pictures[gpu]

    def seen_by(self, gpu: str) -> list[Connection]:
        """Return the clients that can read a GPU."""
        readers = self._seen_by.get(gpu, {})
        return [readers[number] for number in sorted(readers)]

    def answered_poll(self, gpu: str) -> int:
        """Return the latest poll that all who take turns there have answered, or had time to."""
        takers = (c for c in self.seen_by(gpu) if c.report.takes_turns)
        polls = (c.report.poll for c in takers if not c.is_overdue(self.now))
        return min(polls, default=self.state.poll)

    def is_answer_due(self, gpu: str) -> bool:
        """Return whether a client that takes turns there is slow to answer, but may yet."""
        return any(
            c.report.takes_turns and c.unanswered and self.now - c.unanswered[1] < LEASE_SECONDS
            for c in self.seen_by(gpu)
        )

    def index(self, connection: Connection) -> None:
        """Note the GPUs that a client's report lists."""
        for gpu in connection.report.sees:
            self._seen_by[gpu][connection.id] = connection
        self.touch(connection.report.sees, forget_pictures=True)

    def unindex(self, connection: Connection) -> None:
        """Undo ``index``."""
        for gpu in connection.report.sees:
            self._seen_by[gpu].pop(connection.id, None)
            if not self._seen_by[gpu]:
                del self._seen_by[gpu]
        self.touch(connection.report.sees, forget_pictures=True)

    def forget_pictures(self) -> None:
        """Have every picture taken again."""
        self._pictures.clear()

    def forget_gpu(self, gpu: str) -> None:
        """Drop what is kept for a GPU that nobody waits for."""
        for kept in (self._pictures, self.state.polls, self.state.evicted_polls):
            kept.pop(gpu, None)
