"""Takes a reading of the driver, and turns it into a ``State``."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

from ..allowed import with_actions
from ..driver.reader import Reader
from ..driver.readings import Reading
from ..model import Holder, State
from ..units import NOTICEABLE_BYTES
from .activity import SHORTEST_SAMPLE_SECONDS, ActivityMeter, KernelActivity, guess_kernel_activity
from .holders import holder_of
from .ledger import Account, add_managed, balance, open_accounts
from .ollama import api_addresses
from .owners import Owner, Root
from .ports import Listeners
from .process_index import ProcessIndex, own_viewer
from .processes import Process
from .snapshot import Snapshot, as_stale, biggest_first

# Sampling CPU time is the main cost with many holders. Kernels are sampled every time.
_SAMPLE_EVERY_SECONDS = 10
_REPEAT_IF_FASTER_THAN_SECONDS = 0.7
#: Without persistence mode, a driver's first answer takes longer than one reading waits.
MOST_FIRST_READINGS = 4


@dataclass(frozen=True)
class KernelFacts:
    """What the server knows about one of its kernels."""

    activity: KernelActivity
    #: The same when it is called, since a reading takes a while.
    activity_now: Callable[[], KernelActivity]
    #: The frameworks' own figures by GPU UUID, ``None`` where a GPU is in use without one.
    estimates: Mapping[str, int | None] = field(default_factory=dict)
    #: Their managed memory by GPU UUID, which the driver lists under no process.
    managed: Mapping[str, int] = field(default_factory=dict)
    #: How many ports it listens on by being a kernel.
    own_ports: int = 0
    #: Its agent has said which GPUs it uses.
    has_reported: bool = False


class Survey:
    """Takes snapshots of the machine. It blocks, and is for one thread at a time."""

    def __init__(self, *, anonymize: bool = False, allow_unload: bool | None = None) -> None:
        """The arguments are the settings ``anonymize_users`` and ``allow_unload``."""
        viewer = own_viewer(anonymize=anonymize)
        #: Whether Ollama may be asked to unload.
        self.may_unload = viewer.hub_user is None if allow_unload is None else allow_unload
        self._reader = Reader()
        self._processes = ProcessIndex(viewer)
        self._meters: dict[str, ActivityMeter] = {}
        self._holders: dict[str, Holder] = {}
        self._last_good: Snapshot | None = None
        self._devices: object = None
        self._attempted_at = datetime.now(timezone.utc), time.monotonic()
        self._listeners = Listeners()
        self._unconfirmed: frozenset[str] = frozenset()
        #: The ids of the holders that are an Ollama whose API can be reached.
        self._unloadable: set[str] = set()

    def __enter__(self) -> Survey:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the process that reads the driver."""
        self._reader.close()

    def state(self) -> State:
        """Return the machine's state now."""
        return self.take().state

    def first(self) -> Snapshot:
        """Do as ``take``, and give a driver that has never answered more time."""
        for _ in range(MOST_FIRST_READINGS):
            if not (snapshot := self.take()).awaits_first_answer:
                break
        return snapshot

    def take(
        self,
        roots: Sequence[Root] = (),
        kernels: Mapping[str, KernelFacts] | None = None,
        *,
        scrutinize: Collection[str] = (),
    ) -> Snapshot:
        """Do as ``take_once``, and repeat it a moment later if any holder is unconfirmed."""
        snapshot = self.take_once(roots, kernels or {}, scrutinize=scrutinize)
        if snapshot.unconfirmed:
            time.sleep(SHORTEST_SAMPLE_SECONDS)
            snapshot = self.take_once(roots, kernels or {}, scrutinize=scrutinize)
        return snapshot

    def take_once(
        self,
        roots: Sequence[Root],
        kernels: Mapping[str, KernelFacts],
        *,
        background: bool = False,
        scrutinize: Collection[str] = (),
    ) -> Snapshot:
        """Read the driver and attribute its memory, without sleeping.

        Holders in ``scrutinize`` are judged on their very latest work.
        """
        began, is_first = time.monotonic(), self._last_good is None
        snapshot = self._read(roots, kernels, background, scrutinize)
        meters = self._meters
        # Any other holder that is new is shown as unknown until the next reading.
        awaited = {*kernels, *self._unconfirmed, *self._unloadable}
        urgent = meters.keys() if is_first else meters.keys() & awaited
        self._unconfirmed = frozenset(
            [key for key in urgent if meters[key].is_outdated]
            + [key for key in scrutinize if key in meters and meters[key].has_only_baseline]
        )
        # Much of a first reading's time is the reader's start, which a second does not repeat.
        is_slow = not is_first and time.monotonic() - began > _REPEAT_IF_FASTER_THAN_SECONDS
        if is_slow or snapshot.state.status != "ok":
            return snapshot
        return replace(snapshot, unconfirmed=self._unconfirmed)

    def _read(
        self,
        roots: Sequence[Root],
        kernels: Mapping[str, KernelFacts],
        background: bool,
        scrutinize: Collection[str],
    ) -> Snapshot:
        at = datetime.now(timezone.utc), time.monotonic()
        reading = self._reader.read(background=background)
        previous_devices, self._devices = self._devices, reading.devices
        previous_attempt, self._attempted_at = self._attempted_at, at
        if reading.problem:
            if not reading.devices or reading.devices is previous_devices:
                return as_stale(self._last_good, reading.problem)
            at = previous_attempt  # A slow driver has only now answered the last question.
        self._processes.update(reading, roots)
        accounts = open_accounts(reading, self._processes.listed, self._processes.owners)
        members = self._processes.members
        self._add_estimates(reading, accounts, roots, kernels)
        self._add_unlisted(reading, accounts, kernels)
        add_managed(reading, accounts, {key: k.managed for key, k in kernels.items() if k.managed})
        holders = self._describe(accounts, members, kernels, scrutinize)
        gpus = balance(reading, holders)

        lacking = {gpu.uuid for gpu in gpus if (gpu.unattributed_bytes or 0) >= NOTICEABLE_BYTES}
        if hidden := self._hidden_accounts(reading, lacking):
            accounts |= hidden
            members = members | {key: list(each.processes()) for key, each in hidden.items()}
            holders += self._describe(hidden, members, {}, scrutinize)
        self._holders = {holder.id: holder for holder in holders}
        for key in self._meters.keys() - accounts.keys():
            del self._meters[key]
            self._unloadable.discard(key)

        state = State(
            "ok",
            gpus=gpus,
            holders=biggest_first(holders),
            driver_version=reading.driver_version,
            cuda_version=reading.cuda_version,
        )
        between_cells = {
            key: (facts.own_ports, facts.activity.use_count)
            for key, facts in kernels.items()
            if key in self._holders and self._holders[key].state != "unknown"
            if not facts.activity.running
        }
        serving = self._listeners.among(between_cells, members, scrutinize)
        meters = self._meters
        settling = [key for key in scrutinize if key in meters and meters[key].may_only_seem_busy]
        ticking = {key for key, meter in meters.items() if meter.only_ticks}
        self._last_good = Snapshot(
            state, at[0], accounts, members, reading.wddm, at[1], serving, settling, ticking
        )
        return as_stale(self._last_good, reading.problem) if reading.problem else self._last_good

    def _add_estimates(
        self,
        reading: Reading,
        accounts: dict[str, Account],
        roots: Sequence[Root],
        kernels: Mapping[str, KernelFacts],
    ) -> None:
        """Book the frameworks' own figures where the driver cannot say what a kernel has."""
        blind = reading.foreign_ids or reading.wddm
        present = {device.gpu.uuid for device in reading.devices}
        for root in roots:
            facts = kernels.get(root.id)
            if not facts or not facts.estimates or not (blind or root.id in accounts):
                continue
            account = accounts.get(root.id) or Account(Owner(root.id, "kernel", root.label, root))
            allowed = present if blind else account.entries.keys()
            account.estimates = {
                gpu: facts.estimates[gpu] for gpu in facts.estimates.keys() & allowed
            }
            if account.entries or account.estimates:
                accounts[root.id] = account

    def _add_unlisted(
        self, reading: Reading, accounts: dict[str, Account], kernels: Mapping[str, KernelFacts]
    ) -> None:
        """Where the driver's lists name nobody, book the processes that have a GPU open."""
        present = {device.gpu.uuid for device in reading.devices}
        for process, gpus in self._processes.unlisted.items():
            owner = self._processes.owners[process]
            facts = kernels.get(owner.id)
            # Asking whether there is a GPU is enough to open it, and an agent knows better.
            if facts and facts.has_reported and process.program.role == "kernel":
                continue
            for gpu in gpus & present:
                account = accounts.setdefault(owner.id, Account(owner))
                account.entries.setdefault(gpu, {})[process] = None

    def _hidden_accounts(self, reading: Reading, lacking: set[str]) -> dict[str, Account]:
        files = {
            device.device_file: device.gpu.uuid
            for device in reading.devices
            if device.device_file and device.gpu.uuid in lacking
        }
        accounts: dict[str, Account] = {}
        if not files:
            return accounts
        workers = self._processes.hidden_workers(files)
        families: dict[object, Owner] = {}
        for process in sorted(workers, key=lambda worker: (worker.started, worker.pid)):
            owner = self._processes.as_leftover(process)
            gpus = frozenset(files[name] for name in workers[process] & files.keys())
            if owner.kind == "leftover" and gpus:
                # The workers of one job keep the same memory until the last has gone.
                family = process.session, owner.label, owner.origin, gpus
                owner = families.setdefault(family, owner)
                account = accounts.setdefault(owner.id, Account(owner))
                for gpu in gpus:
                    account.entries.setdefault(gpu, {})[process] = None
        return accounts

    def _describe(
        self,
        accounts: Mapping[str, Account],
        members: Mapping[str, Sequence[Process]],
        kernels: Mapping[str, KernelFacts],
        scrutinize: Collection[str],
    ) -> list[Holder]:
        now = time.monotonic()
        earlier_accounts = self._last_good.accounts if self._last_good else {}
        serving = self._last_good.serving if self._last_good else ()
        watched = {*scrutinize, *self._unloadable}
        holders = []
        for key, account in accounts.items():
            meter = self._meters.get(key) or self._meters.setdefault(key, ActivityMeter())
            facts = kernels.get(key)
            if facts:
                activity = meter.discounting_agent(facts.activity, facts.activity_now())
                meter.sample(members.get(key, ()), activity, account.working, serves=key in serving)
            elif key in watched or meter.is_due(now, _SAMPLE_EVERY_SECONDS):
                activity = guess_kernel_activity(account.owner.head)
                meter.sample(members.get(key, ()), activity, account.working)
                if account.owner.kind != "other_user":
                    meter.notice_stop(account.processes())
            elif account.working:
                meter.note_gpu_work()
            holder, earlier = self._holders.get(key), earlier_accounts.get(key)
            verdict = meter.state, meter.idle_since
            if not holder or account != earlier or verdict != (holder.state, holder.idle_since):
                holder = holder_of(account, meter, members.get(key, ()), holder)
                if account.owner.is_ollama:
                    holder = self._as_ollama(holder, account.owner)
            holders.append(holder)
        return holders

    def _as_ollama(self, holder: Holder, owner: Owner) -> Holder:
        """Return an Ollama's holder, with Unload in place of the command where that can work."""
        is_known = holder.id in self._unloadable  # An unload finds the address again.
        if is_known or (self.may_unload and owner.head and api_addresses(owner.head)):
            self._unloadable.add(holder.id)
            holder = replace(holder, reach=(*holder.reach, "api"), note=None)
        return with_actions(replace(holder, unloads=True))
