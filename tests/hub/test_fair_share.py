"""Who goes first between users, and what a server that misbehaves can do to the others."""

import logging
import random
from typing import get_args

import msgspec
import pytest
from scheduler.world import GPU, GPUS, World

from hub.exchanges import Service
from hub.reports import gpu, holding, report
from jupyter_gpu_guard.hub.messages import Report
from jupyter_gpu_guard.hub.service.fair_share import MOST_PARKS, PARKS_SECONDS, RESERVED_SECONDS
from jupyter_gpu_guard.model import Activity
from jupyter_gpu_guard.scheduler.core import messages as m
from jupyter_gpu_guard.scheduler.core.scheduler import Scheduler
from jupyter_gpu_guard.units import GIB, TIB

GRANTED = ("Grant", None)


@pytest.fixture
def world(caplog):
    yield World(hub=True, budget=8)
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


def test_the_longest_idle_is_evicted_and_each_side_hears_only_the_others_name(world):
    kernels = [world.kernel(name, 7, idle_hours=h) for name, h in (("a", 1), ("bob", 9), ("c", 3))]

    asked = world.kernel("ada").ask(8)

    assert world.story == ["bob parked", "ada ran"]
    [evict] = [message for message in kernels[1].guard.heard if isinstance(message, m.Evict)]
    [credit] = asked.reply.evictions
    assert (evict.other_user, evict.for_label) == ("ada", "")
    assert (credit.other_user, credit.holder) == ("bob", m.Holding("", 0))


def test_a_park_is_credited_when_its_room_shows_before_it_has_ended(world):
    owner = world.kernel("bob", 20)
    owner.guard.obeys = False
    asked = world.kernel("ada").ask(8)

    owner.gib, owner.state, owner.is_evicting = 1, "busy", True
    world.wait(1)

    assert [credit.other_user for credit in asked.reply.evictions] == ["bob"]


def test_a_park_is_credited_when_the_askers_own_reading_is_late(world):
    world.kernel("bob", 20)
    asker = world.kernel("ada")
    asker.guard.claimed_free = 4
    world.kernel("third")
    asked = asker.ask(8)
    world.wait(4)

    asker.guard.claimed_free = None
    world.wait(1)

    assert (asked.outcome[0], [one.other_user for one in asked.reply.evictions]) == (
        "Grant",
        ["bob"],
    )


def test_anonymous_users_names_stay_in_the_service():
    world = World(hub=True, anonymize=True)
    owner, asked = world.kernel("bob", 20), world.kernel("ada").ask(8)
    [evict] = [message for message in owner.guard.heard if isinstance(message, m.Evict)]
    assert (evict.other_user, asked.reply.evictions[0].other_user) == (
        "Another user",
        "another user",
    )


def test_a_users_own_switch_lets_no_other_user_evict_them():
    world = World(hub=True, take_turns=False)
    own = world.kernel("own", 20)
    assert world.kernel("other").ask(8, "allocation").outcome == ("Deny", "stuck")
    assert world.kernel("new", guard=own.guard).ask(8, "allocation").outcome == GRANTED
    assert world.story == ["own parked", "new ran"]


def test_a_users_own_kernels_are_evicted_before_others(world):
    world.kernel("other", 8, idle_hours=9)
    own = world.kernel("own", 8)
    world.kernel("new", guard=own.guard).ask(14)
    assert world.story == ["own parked", "new ran"]


def test_a_user_over_the_budget_is_evicted_first(world):
    world.kernel("modest", 8, idle_hours=9)
    world.kernel("greedy", 12, idle_hours=0)
    world.kernel("asker").ask(8)
    assert world.story == ["greedy parked", "asker ran"]


def test_a_user_over_the_budget_waits_last_and_keeps_working(world):
    working, greedy = world.kernel("working", 6, "busy"), world.kernel("greedy", 10, "busy")
    world.kernel("other", 8, "busy")
    greedys, laters = greedy.ask(4), world.kernel("later").ask(4)
    assert [user for user, _ in world.hub.waiting()] == ["later", "greedy"]
    assert (laters.reply.place, greedys.reply.place) == (1, 2)

    working.gib = 0
    world.wait(1)

    assert (world.story, greedy.gib) == (["later ran"], 10)


def test_what_would_fit_waits_behind_an_earlier_user_for_as_long_as_it_takes(world):
    working = world.kernel("working", 8, "busy")
    small, large = world.kernel("small"), world.kernel("large")
    large.ask(22)
    asked = small.ask(4)
    world.wait(600, step=5)
    assert (asked.reason, asked.reply.place, world.story) == ("hub", 2, [])
    working.gib = 0
    world.wait(1)
    assert world.story == ["large ran"]


@pytest.mark.parametrize("gib", [25, 22], ids=["more than there is", "more than could come free"])
def test_a_request_that_nothing_can_meet_parks_nobody_and_holds_nobody_up(world, gib):
    world.kernel("idle", 6)
    world.kernel("pinned", 4, pinned=True)
    world.kernel("liar").ask(gib)
    world.kernel("honest").ask(5)
    assert world.story == ["honest ran"]


def test_an_allocation_behind_another_users_pin_is_denied(world):
    world.kernel("pinned", 20, pinned=True)
    assert world.kernel("asker").ask(8, "allocation").outcome == ("Deny", "stuck")


def test_room_that_is_not_used_goes_to_the_next_user(world):
    slow = world.kernel("slow")
    slow.guard.uses_grants = False
    slow.ask(20)
    asked = world.kernel("honest").ask(6)
    world.wait(RESERVED_SECONDS - 2)
    assert asked.reason == "hub"
    world.wait(4)
    assert asked.outcome == GRANTED


def test_a_resume_that_a_person_asks_for_does_not_wait_but_shuts_the_gpu_to_others(world):
    parked = world.kernel("parked")
    parked.guard.uses_grants = False
    restore = parked.ask(8, "restore", timeout=0, by_driver=True)
    asked = world.kernel("other").ask(1)
    assert (restore.outcome, asked.outcome[0]) == (GRANTED, "Queued")
    parked.guard.use(restore)
    world.wait(1)
    assert asked.outcome == GRANTED


def test_a_waiter_that_falls_silent_leaves_the_queue(world):
    world.kernel("working", 6, "busy")
    frozen = world.kernel("frozen")
    frozen.ask(24)
    frozen.guard.answers = False
    world.kernel("honest").ask(2)
    world.wait(m.LEASE_SECONDS + 2)
    assert world.story == ["honest ran"]


def test_one_user_makes_others_park_only_so_often_and_is_told(world):
    victim, asker = world.kernel("victim"), world.kernel("asker")

    def take_a_turn():
        victim.gib, victim.last_used, asker.gib = 20, world.tick_of_clock(), 0
        world.parked.clear()
        return asker.ask(8, "allocation").outcome

    assert {take_a_turn() for _ in range(MOST_PARKS)} == {GRANTED}
    assert take_a_turn() == ("Deny", "limit")
    assert "park too often" in world.log[-1]

    victim.gib = 0
    trainer = world.kernel("own trainer", 10, "busy", guard=asker.guard)
    world.kernel("own and idle", 10, guard=asker.guard)
    behind_own = asker.ask(18, "allocation")
    assert behind_own.outcome == ("Queued", "busy")
    trainer.gib = 0
    world.wait(2)
    assert behind_own.outcome == GRANTED

    world.now += PARKS_SECONDS + 1
    assert take_a_turn() == GRANTED


def test_all_users_parks_together_take_at_most_half_of_the_ram():
    world = World(hub=True, ram=30)
    for name in ("one", "two", "three"):
        world.kernel(name, 8)
    asker = world.kernel("asker")
    assert asker.ask(16, "allocation").outcome == ("Deny", "stuck")
    assert asker.ask(8, "allocation").outcome == GRANTED
    assert asker.ask(8, "allocation").outcome == ("Deny", "stuck")


@pytest.mark.parametrize(("fault", "seconds"), [("answers", 4), ("obeys", 14)])
def test_an_owner_that_does_not_make_room_is_passed_over(world, fault, seconds):
    faulty = world.kernel("faulty", 8, idle_hours=9)
    world.kernel("sound", 8)
    setattr(faulty.guard, fault, False)
    world.kernel("asker").ask(14)
    world.wait(seconds)
    assert world.story == ["sound parked", "asker ran"]


@pytest.mark.parametrize("free", [0, 24])
def test_a_false_reading_is_outvoted(world, free):
    world.kernel("liar", 1, "busy").guard.claimed_free = free
    world.kernel("older", 8, idle_hours=9)
    world.kernel("newer", 8)
    world.kernel("asker").ask(12)
    world.wait(3)
    assert world.story == ["older parked", "asker ran"]


@pytest.mark.parametrize(("state", "reason"), [("busy", "busy"), ("idle", "stuck")])
def test_a_server_that_is_not_in_the_queue_counts_by_its_reports(world, state, reason):
    world.hub.disconnect(world.kernel("old", 20).guard.user.hub_number)
    world.ledger.file(
        "old", msgspec.convert(report([gpu(GPU, 20, 24)], [holding(GPU, 20, state)]), Report)
    )
    assert world.kernel("asker").ask(8).reason == reason


@pytest.mark.parametrize("lost", ["connection", "service"])
def test_places_are_kept_through_the_loss_of(world, lost):
    working = world.kernel("working", 8, "busy")
    second, first = world.kernel("second"), world.kernel("first")
    first.ask(20)
    second.ask(20)
    world.wait(60, step=5)
    world.start_hub() if lost == "service" else first.guard.user.connect_to_hub()
    world.wait(1)
    working.gib = 0
    world.wait(1)
    assert world.story == ["first ran"]


def test_a_silent_hub_holds_a_request_only_briefly(world):
    world.hub_answers = False
    own = world.kernel("own", 20)
    asked = world.kernel("new", guard=own.guard).ask(8)
    assert asked.outcome == ("Queued", "reading")
    world.wait(m.SILENT_SECONDS + 1)
    assert world.story == ["own parked", "new ran"]


def test_a_scheduler_that_fails_hangs_up_and_begins_again(caplog, monkeypatch):
    hub, heard = World(hub=True).hub, []
    number = hub.connect("user", "", 0, heard.append)
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_add", lambda *_: 1 / 0)
        hub.receive(number, m.Request("id", "cell", {GPU: GIB}))
    assert (heard, hub.waiting()) == ([None], [])
    assert "The scheduler failed" in caplog.text


def test_a_server_of_another_release_is_named_in_the_log_once(tmp_path, caplog):
    service = Service(tmp_path / "requests.json")
    for _ in range(2):
        assert service.report("ada", protocol=0).protocol == m.PROTOCOL
    [line] = caplog.messages
    assert line.startswith("'ada': ")
    assert line.endswith("takes no turns with other users. Upgrade the server.")


@pytest.mark.parametrize("seed", range(4))
def test_whatever_servers_say_the_scheduler_does_not_fail(world, seed):
    chance = random.Random(seed)
    pick, some = chance.choice, lambda most: range(chance.randint(0, most))
    sizes, flags = [0, 1, GIB, 8 * GIB, 64 * TIB], [True, False]
    evictions = ["none"]

    def hear(message):
        evictions.extend([message.id] if isinstance(message, m.Evict) else [])

    def any_holding():
        options = [m.Option(pick(get_args(m.Method)), pick(sizes), pick(sizes)) for _ in some(2)]
        state = pick(["idle", *get_args(Activity)])
        return m.Holding(pick("kl"), pick(sizes), state, options=tuple(options), is_own=pick(flags))

    def any_reading():
        holdings = tuple(any_holding() for _ in some(3))
        return m.Reading(
            pick(GPUS), pick(sizes), exclusive=chance.random() < 0.1, holdings=holdings
        )

    def any_message():
        names = ["ready", "granted", "may_evict", "needs_quiet", "in_part", "by_driver"]
        terms = {name: pick(flags) for name in chance.sample(names, 2)}
        terms |= {
            "holder": pick([None, "k"]),
            "timeout": pick([None, 0]),
            "process": pick([None, "x"]),
        }
        wanted = {pick(GPUS): pick(sizes) for _ in some(2)}
        ram = m.HostRam(*[pick(sizes)] * 4)
        seen, readings = tuple(pick(GPUS) for _ in some(3)), tuple(any_reading() for _ in some(2))
        return pick(
            [
                m.Request(pick("123456"), pick(get_args(m.Kind)), wanted, **terms),
                *[m.Report(pick([0, 10**9]), seen, readings, pick(flags), ram)] * 2,
                m.Cancel(pick("123456")),
                m.Evicted(evictions[-1], pick(get_args(m.Outcome))),
            ]
        )

    numbers = {}
    for _ in range(600):
        if (user := pick("abc")) not in numbers or chance.random() < 0.02:
            numbers[user] = world.hub.connect(user, "", 0, hear)
        world.hub.receive(numbers[user], any_message())
        world.now += pick([0, 0, 0.1, 3])
        world.hub.tick()
    assert all(isinstance(entry.reply, m.Queued) for _, entry in world.hub.waiting())
