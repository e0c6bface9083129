"""How a user's processes find, start and replace their scheduler, over real sockets."""

import asyncio
import contextlib
import functools
import os
import signal
import sys
from pathlib import Path

import msgspec
import psutil
import pytest
from filelock import FileLock
from msgspec.structs import replace
from scheduler.peer import GPU, Peer
from support.waiting import eventually

from jupyter_gpu_guard import storage
from jupyter_gpu_guard.identity import identity_of, is_alive
from jupyter_gpu_guard.scheduler import channel, helper, host, recording
from jupyter_gpu_guard.scheduler.channel import Address, connect, listen, user_file
from jupyter_gpu_guard.scheduler.core import messages as m
from jupyter_gpu_guard.scheduler.core.events import Decided
from jupyter_gpu_guard.scheduler.core.scheduler import Scheduler
from jupyter_gpu_guard.scheduler.log import Log
from jupyter_gpu_guard.scheduler.rolling_file import RollingFile
from jupyter_gpu_guard.scheduler.wording import describe_decision
from jupyter_gpu_guard.units import GIB

DEAD = {"version": 1, "place": "1", "client_secret": "a", "host_secret": "b", "pid": 1}


def on_a_loop(test):
    """Run a coroutine as a test. The loop's end cancels its peers and closes their schedulers."""

    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


async def until(condition):
    while not condition():  # noqa: ASYNC110 (other processes set no event here)
        await asyncio.sleep(0.01)


async def granted(pending):
    assert isinstance(await pending.decided(), m.Grant)
    return pending


@pytest.fixture(autouse=True)
def address_file(tmp_path, monkeypatch):
    """The one that the commands of ``cli`` use too. A helper that is left there is ended."""
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path / "home" / "runtime"))
    yield user_file(f"scheduler-{m.PROTOCOL}.json")
    with contextlib.suppress(psutil.Error):
        if (left := Address.load()) and helper.__name__ in psutil.Process(left.pid).cmdline():
            os.kill(left.pid, signal.SIGKILL)


@pytest.fixture
def start_peers(cli):
    """Start a process for each label, and have them all ask for that size at one moment."""

    def start(labels, gib):
        script = Path(__file__).with_name("peer.py")
        processes = [cli.spawn([sys.executable, script, label, str(gib)]) for label in labels]
        for process in processes:
            assert process.stdout.readline() == "ready\n"
        for process in processes:
            print(file=process.stdin, flush=True)
        return processes

    return start


async def queue_at_a_host(start_peers, *, may_host):
    """Return another process that is the scheduler, and this one's three peers and their requests.

    The first has room, as has a command that is no client any more. The host's own request is last.
    """
    [process] = start_peers(["host"], 16)
    await until(Address.load)
    command = Peer(may_host=False)
    await until(lambda: command.reserved)
    await granted(command.ask("données.py", 4, process=identity_of(os.getpid())))
    command.close()
    peers = [Peer(may_host=may_host) for _ in range(3)]
    # They connect, and later come back, in the opposite order to that of their places.
    third, second = peers[0].ask("third", 12, since=3), peers[1].ask("second", 10, since=2)
    first = peers[2].ask("first", 12, since=1)
    await until(lambda: peers[0].waiting == ["first", "second", "third"])
    print(file=process.stdin, flush=True)
    await until(lambda: peers[0].waiting == ["second", "third", "host"])
    assert peers[0].reserved == {"first", "données.py"}
    return process, peers, (first, second, third)


@pytest.mark.parametrize("may_host", [True, False], ids=["guards", "commands"])
@on_a_loop
async def test_places_and_reservations_outlive_a_killed_scheduler(start_peers, may_host):
    process, peers, (first, second, third) = await queue_at_a_host(start_peers, may_host=may_host)

    process.kill()

    await until(lambda: Address.load().pid != process.pid)
    await until(lambda: all(peer.waiting == ["second", "third"] for peer in peers))
    assert (Address.load().pid == os.getpid()) == may_host
    assert peers[0].reserved == {"first", "données.py"}
    first.cancel()
    await granted(second)
    await until(lambda: peers[0].waiting == ["third"])
    assert third.is_waiting


@on_a_loop
async def test_a_stopped_scheduler_is_replaced_and_grants_nothing_when_it_goes_on(start_peers):
    process, peers, _ = await queue_at_a_host(start_peers, may_host=True)
    idle = Peer()
    uplink = await idle.client.open_uplink()

    process.send_signal(signal.SIGSTOP)

    await until(lambda: all(peer.waiting == ["second", "third"] for peer in (*peers, idle)))
    while await uplink.receive():  # It ends, so that a server connects the new one to its Hub.
        pass
    successor = Address.load()
    assert successor.pid == os.getpid()

    process.send_signal(signal.SIGCONT)

    await until(lambda: idle.waiting == ["second", "third", "host"] or "host" in idle.reserved)
    assert idle.reserved == {"first", "données.py"}
    assert Address.load() == successor


@on_a_loop
async def test_what_a_dead_scheduler_last_said_is_not_shown_for_ever(start_peers):
    [process] = start_peers(["host"], 1)
    await until(Address.load)
    idle = Peer()
    await until(lambda: idle.reserved == {"host"})
    process.kill()
    await until(lambda: not idle.reserved)


@on_a_loop
async def test_processes_that_start_at_once_share_one_scheduler(start_peers):
    start_peers("abcd", 20)
    await until(Address.load)
    observer = Peer()
    await until(lambda: len(observer.reserved) + len(observer.waiting) == 4)
    assert len(observer.reserved) == 1


@on_a_loop
async def test_a_lock_that_is_never_given_back_stops_nobody(address_file, monkeypatch):
    monkeypatch.setattr(channel, "_LOCK_SECONDS", 0.05)
    monkeypatch.setattr(helper, "_LOCK_SECONDS", 0.05)
    with FileLock(address_file.with_suffix(".lock")), FileLock(user_file("helper.lock")):
        await granted(Peer(may_host=False).ask("first", 20))
        (other := Peer()).ask("second", 20)
        await until(lambda: other.waiting == ["second"])


@pytest.mark.parametrize(
    "content",
    [None, b"", b'{"version": 1, "pla', b'{"version": 1, "pid": []}', msgspec.json.encode(DEAD)],
    ids=["deleted", "empty", "torn", "wrong", "dead"],
)
@on_a_loop
async def test_an_address_file_that_is_lost_is_written_again(address_file, monkeypatch, content):
    def damage():
        address_file.unlink(missing_ok=True)
        if content is not None:
            address_file.write_bytes(content)

    monkeypatch.setattr(host, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(host, "_RECOVERY_SECONDS", 0)
    damage()
    await granted(Peer().ask("first", 20))
    address = Address.load()

    damage()

    await until(lambda: Address.load() == address)
    (other := Peer()).ask("second", 20)
    await until(lambda: other.waiting == ["second"])


@on_a_loop
async def test_a_command_that_can_write_no_address_is_its_own_scheduler(address_file):
    address_file.mkdir()  # This stops root too.
    peer = Peer(may_host=False)
    await granted(peer.ask("first", 20))
    peer.ask("second", 20)
    await until(lambda: peer.waiting == ["second"])


@on_a_loop
async def test_neither_side_talks_to_one_without_its_secret(address_file):
    async def serve(peer, is_uplink):
        served.append(await peer.receive())

    served = []
    server, address = await listen(serve)
    with contextlib.closing(server):
        assert await connect(replace(address, client_secret=address.host_secret)) is None
        assert not served
        assert await connect(replace(address, host_secret=address.client_secret)) is None
        with contextlib.closing(await connect(address)) as own:
            own.send(m.Cancel("id"))
            await until(lambda: m.Cancel("id") in served)

    address.publish(None)
    assert address_file.stat().st_mode & 0o077 == address_file.parent.stat().st_mode & 0o077 == 0


def test_a_helper_keeps_a_commands_room_and_then_ends_by_itself(cli, address_file):
    async def see_reservation():
        with contextlib.closing(Peer(may_host=False)) as peer:
            await asyncio.wait_for(until(lambda: peer.reserved), 60)
            return [request.process for request in peer.client.status.reserved]

    program = [sys.executable, "-c", "print('started', flush=True); input()"]
    job = cli.start("run", "--need", "8G", "--", *program)
    assert job.stdout.readline() == "started\n"
    process = psutil.Process(Address.load().pid)
    identity = identity_of(process.pid)

    assert psutil.Process(job.pid).cmdline() == program
    assert asyncio.run(see_reservation()) == [identity_of(job.pid)]
    assert process not in psutil.Process(job.pid).children(recursive=True)
    assert os.getsid(process.pid) != os.getsid(job.pid)
    pipes = {os.fstat(pipe.fileno()).st_ino for pipe in (job.stdin, job.stdout, job.stderr)}
    assert pipes.isdisjoint(Path(f"/proc/{process.pid}/fd/{fd}").stat().st_ino for fd in range(3))

    job.communicate("\n")

    eventually(lambda: not is_alive(identity))
    assert not address_file.exists()


@pytest.mark.parametrize(
    "part",
    [(Scheduler, "_plan_and_tell"), (Log, "add_decision"), (storage, "load")],
    ids=lambda p: p[1],
)
@on_a_loop
async def test_nobody_waits_for_schedulers_that_keep_failing(monkeypatch, caplog, part):
    with monkeypatch.context() as patch:
        patch.setattr(*part, lambda *_: 1 / 0)
        peer = Peer()
        cell, allocation = peer.ask("cell", 20, "cell"), peer.ask("allocation", 20, "allocation")
        unready = peer.ask("unready", 20, "cell", ready=False)

        assert (await cell.decided()).sizes == {GPU: 20 * GIB}
        assert isinstance(await allocation.decided(), m.Deny)
        assert unready.is_waiting
        assert "ZeroDivisionError" in caplog.text

    await until(lambda: peer.reserved == {"cell"})


@on_a_loop
async def test_an_absurd_size_is_denied_and_disturbs_nobody():
    peer = Peer()
    await granted(peer.ask("first", 20))
    second = peer.ask("second", 20)
    assert (await peer.ask("absurd", 2**30, "allocation").decided()).reason == "too_large"
    assert second.is_waiting


@on_a_loop
async def test_a_file_keeps_its_latest_lines_within_its_bound():
    file, lines = RollingFile("test", 1000), [b"%09d" % number for number in range(1000)]
    for line in lines:
        file.add(line)
        file.close()

    assert 100 <= len(kept := file.lines()) <= 202
    assert kept == lines[-len(kept) :]
    assert {path.stat().st_mode & 0o077 for path in user_file("").glob("test.*")} == {0}


async def two_requests(name):
    """Have one scheduler grant one request after the other, and then end."""
    with contextlib.closing(Peer()) as peer:
        first, second = peer.ask(f"{name} 1", 20), peer.ask(f"{name} 2", 20)
        await until(lambda: peer.waiting)
        first.cancel()
        await granted(second)


def logged_and_replayed():
    replayed = recording.replay(recording.events_file().lines())
    decisions = [describe_decision(one) for one in replayed if isinstance(one, Decided)]
    return [entry.message for entry in Log().entries()], decisions


@on_a_loop
async def test_a_recording_replays_to_the_logged_decisions_also_past_a_torn_line():
    await two_requests("early")
    for path in user_file("").glob("*.jsonl"):
        with path.open("ab") as file:
            file.write('\n{"label": "é'.encode()[:-1])
    await two_requests("late")

    logged, replayed = logged_and_replayed()

    assert replayed == logged
    story = ["{} 1 got", "{} 2 waits", "{} 2 got"]
    expected = [line.format(name) for name in ("early", "late") for line in story]
    assert [" ".join(message.split()[:3]) for message in logged] == expected


@on_a_loop
async def test_a_recording_that_has_lost_its_beginning_still_replays_its_end(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_BYTES", 8000)
    with contextlib.closing(Peer()) as peer:
        await granted(peer.ask("keeps the scheduler at work", 1))
        for number in range(40):
            (await granted(peer.ask(str(number), 20))).cancel()

    logged, replayed = logged_and_replayed()

    assert 0 < len(replayed) < len(logged)
    assert replayed == logged[-len(replayed) :]
