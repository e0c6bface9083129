"""Who goes first and who is evicted, among one user's kernels and commands."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler.world import GPU, GPUS, World

from jupyter_gpu_guard.scheduler.core.choice import choose
from jupyter_gpu_guard.scheduler.core.events import Exited
from jupyter_gpu_guard.scheduler.core.messages import LEASE_SECONDS, Grant, Holding, Option
from jupyter_gpu_guard.units import GIB

GRANTED = ("Grant", None)


@pytest.fixture
def world():
    return World()


def slow(world, name, gib=0):
    """A kernel that does not use what it is granted."""
    kernel = world.kernel(name, gib)
    kernel.guard.uses_grants = False
    return kernel


@pytest.mark.parametrize(
    ("gib", "evicted"),
    [(3, ["cached released"]), (6, ["old parked"]), (11, ["cached released", "old parked"])],
)
def test_caches_go_first_and_then_the_least_recently_used(world, gib, evicted):
    world.kernel("recent", 8)
    world.kernel("old", 8, idle_hours=9)
    world.kernel("cached", 8, cache=3)
    world.kernel("new").ask(gib)
    assert world.story == [*evicted, "new ran"]


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 1)), max_size=6),
    st.integers(1, 30),
    st.integers(0, 30),
)
def test_the_choice_is_enough_and_no_more_and_fits_the_hosts_ram(holders, shortfall, ram):
    def options(cache, live, context):
        parks = Option("tensors", cache + live, live), Option("driver", cache + live + context, 9)
        return Option("release", cache), *parks

    holdings = [Holding(str(n), sum(h), options=options(*h)) for n, h in enumerate(holders)]
    choices = choose(holdings, shortfall, host_bytes=ram)
    gains = [choice.option.frees for choice in choices]
    assert not gains or sum(gains) >= shortfall > sum(gains) - min(gains)
    assert sum(choice.option.host_bytes for choice in choices) <= ram
    assert len({choice.holding.id for choice in choices}) == len(choices)
    assert bool(choose(holdings, shortfall)) == (sum(map(sum, holders)) >= shortfall)


def test_with_turns_off_only_a_guards_own_caches_are_released(world):
    own, other = (world.guard(takes_turns=False) for _ in range(2))
    world.kernel("own", 10, cache=4, guard=own)
    world.kernel("other", 10, cache=8, guard=other, idle_hours=9)
    assert world.kernel("large", guard=own).ask(9).outcome == ("Queued", "stuck")
    assert world.story == []
    own.cancel(*own.asked.values())
    world.kernel("small", guard=own).ask(8)
    assert world.story == ["own released", "small ran"]


@pytest.mark.parametrize(("large", "outcome"), [(10, GRANTED), (22, ("Queued", "busy"))])
def test_a_small_request_goes_ahead_only_where_it_cannot_delay_an_earlier_one(
    world, large, outcome
):
    world.kernel("train", 18, "busy")
    world.kernel("large").ask(large)
    assert world.kernel("small").ask(4).outcome == outcome


def test_the_holder_that_others_wait_for_goes_ahead_of_them(world):
    train = world.kernel("train", 18, "busy")
    world.kernel("large").ask(22)
    assert train.ask(4, "allocation").outcome == GRANTED


@settings(max_examples=25)
@given(st.integers(1, 24), st.randoms(use_true_random=True))
def test_nobody_starves_however_many_come_after(wanted, random):
    """Each job ends after five seconds, and two newcomers arrive in each."""
    world = World()
    guard = world.guard()
    for number in range(random.randint(1, 3)):
        world.kernel(f"k{number}", random.randint(1, 8), "busy", guard=guard, idle_hours=0)
    first = world.kernel("first", guard=guard).ask(wanted)
    for second in range(12):
        for number in range(2):
            world.kernel(f"{second}-{number}", guard=guard).ask(random.randint(1, 6))
        for kernel in world.kernels:
            kernel.gib *= kernel.last_used > world.now - 5
        world.wait(1)
    assert first.outcome == GRANTED


def test_a_reservation_shrinks_as_it_is_used_and_lapses_if_it_is_not(world):
    loading, other = slow(world, "loading", 1), world.kernel("other")
    loading.state, asked = "busy", loading.ask(20)
    waiting = other.ask(10)
    loading.gib = 7
    world.wait(1)
    assert (asked.reply.sizes, waiting.reason) == ({GPU: 14 * GIB}, "busy")
    world.wait(600, step=5)
    assert (asked.reply.sizes, waiting.outcome) == ({}, GRANTED)


def test_a_commands_reservation_outlasts_its_connection_but_not_its_process(world):
    command = slow(world, "train.py")
    asked = command.ask(20, "command", process="1 2 3")
    user = command.guard.user
    user.guards.remove(command.guard)
    user.disconnect(command.guard.number)
    assert world.kernel("hasty").ask(6, "command", timeout=0).outcome == GRANTED
    waiting = world.kernel("other").ask(10)
    world.wait(2 * LEASE_SECONDS)
    assert waiting.reason == "busy"

    user.handle(Exited(asked.request.id))
    world.wait(1)

    assert waiting.outcome == GRANTED
    assert user.scheduler.state.is_idle


def test_nothing_is_denied_before_the_askers_own_options_have_come(world):
    own, other = (world.guard(takes_turns=False) for _ in range(2))
    world.kernel("cached", 20, cache=10, guard=own)
    own.answers = False
    world.kernel("run", guard=own).ask(8, "command", timeout=0)
    assert (other.status.waiting[0][1].reason, world.log) == ("reading", [])


def test_a_command_gets_the_freest_gpu_that_has_room(world):
    world.kernel("train", 8, "busy")
    command = slow(world, "run")
    assert list(command.ask(10, "command", gpus=GPUS).reply.sizes) == ["GPU-1"]
    assert list(command.ask(15, "command", gpus=GPUS).reply.sizes) == ["GPU-0"]


def test_a_client_that_falls_silent_loses_its_place_and_is_not_waited_for(world):
    world.kernel("train", 6, "busy")
    frozen = world.kernel("frozen", 4, idle_hours=9)
    frozen.ask(20)
    frozen.guard.answers = False
    world.kernel("idle", 10)
    asked = world.kernel("small").ask(8)
    world.wait(LEASE_SECONDS + 1)
    assert (asked.outcome, world.story) == (GRANTED, ["idle parked", "small ran"])


def test_nothing_is_granted_beside_a_restore_and_no_cell_starts_beside_the_drivers(world):
    parked = slow(world, "parked")
    restore = parked.ask(2, "restore", by_driver=True)
    cell, estimate = world.kernel("a").ask(1), world.kernel("b").ask(1, "estimate", timeout=0)
    assert cell.outcome == estimate.outcome == ("Queued", "restore")
    parked.guard.use(restore)
    world.settle()
    assert cell.outcome == estimate.outcome == GRANTED


def test_a_restore_that_cannot_try_again_waits_for_quiet(world):
    working = world.kernel("working", 2, "busy")
    asked = world.kernel("parked").ask(2, "restore", needs_quiet=True)
    assert (asked.reason, [holding.id for holding in asked.reply.holders]) == ("quiet", ["working"])
    working.state = "idle"
    world.wait(1)
    assert asked.outcome == GRANTED


@pytest.mark.parametrize(
    ("gib", "kind", "outcome"),
    [
        (14, "allocation", ("Queued", "busy")),
        (15, "allocation", ("Deny", "stuck")),
        (25, "allocation", ("Deny", "too_large")),
        (15, "cell", ("Queued", "stuck")),
    ],
)
def test_an_allocation_waits_only_for_work_that_will_end(world, gib, kind, outcome):
    world.kernel("train", 10, "busy")
    world.kernel("pinned", 10, pinned=True)
    assert world.kernel("new").ask(gib, kind).outcome == outcome


def test_what_only_a_person_can_help_holds_nobody_up(world):
    world.kernel("pinned", 18, pinned=True)
    world.kernel("large").ask(22)
    assert world.kernel("small").ask(4).outcome == GRANTED


def test_an_estimate_takes_what_idle_holders_can_give_and_never_waits_for_work(world):
    world.kernel("train", 10, "busy")
    world.kernel("idle", 10)
    asked = world.kernel("new").ask(20, "estimate", timeout=0, in_part=True)
    assert (asked.outcome, world.story) == (("Deny", "busy"), ["idle parked"])
    assert [evict.holder.label for evict in asked.reply.evictions] == ["idle"]


def test_an_allocation_is_denied_when_its_time_is_up(world):
    world.kernel("train", 20, "busy")
    asked = world.kernel("new").ask(8, "allocation", timeout=300)
    world.wait(295, step=5)
    assert asked.outcome == ("Queued", "busy")
    world.wait(10, step=5)
    assert (asked.outcome, asked.reply.timed_out) == (("Deny", "busy"), True)


@pytest.mark.parametrize(("gib_left", "outcome"), [(0, GRANTED), (20, ("Deny", "stuck"))])
def test_a_program_that_has_ended_gets_a_moment_to_leave_the_gpu(world, gib_left, outcome):
    ending = world.kernel("ending", 20, "busy", pinned=True)
    asked = world.kernel("next", 1, "busy").ask(8, "allocation")
    ending.state = "idle"
    world.wait(1)
    assert asked.outcome == ("Queued", "busy")
    ending.gib = gib_left
    world.wait(3)
    assert asked.outcome == outcome


def test_in_a_deadlock_the_youngest_is_denied(world):
    older, younger = (world.kernel(name, 10, "busy") for name in ("older", "younger"))
    first, second = older.ask(8, "allocation"), younger.ask(8, "allocation")
    assert (first.outcome, second.outcome) == (("Queued", "busy"), ("Deny", "deadlock"))


def test_parks_take_at_most_half_of_the_ram_but_two_kernels_can_change_places():
    world = World(ram=48)
    first, second, third = (world.kernel(name) for name in ("first", "second", "third"))
    for kernel in (first, second):
        kernel.ask(20)
        kernel.state = "idle"
    assert third.ask(20, "allocation").outcome == ("Deny", "stuck")
    assert isinstance(first.ask(20, "restore").reply, Grant)


def test_those_who_waited_keep_their_order_when_the_scheduler_dies(world):
    train = world.kernel("train", 20, "busy")
    second, first = world.kernel("second"), world.kernel("first")
    first.ask(14)
    second.ask(14)
    train.gib = 0
    first.guard.user.start(opens_at=world.now + 1)
    world.wait(2)
    assert world.story == ["first ran"]


def test_the_log_says_who_asked_for_how_much_what_came_of_it_and_why(world):
    world.kernel("kept.ipynb", 12, pinned=True)
    world.kernel("old.ipynb", 8, idle_hours=0).last_used = 0
    new = world.kernel("new.ipynb")
    new.ask(13, "allocation")
    new.ask(10, "allocation")
    assert world.log == [
        "new.ipynb was denied 13 GiB on GPU 0. kept.ipynb holds 12 GiB and is idle. It is pinned. "
        "old.ipynb holds 8 GiB and is idle. Too little could be freed without asking you.",
        "new.ipynb needs 10 GiB on GPU 0. Parking old.ipynb to make room.",
        "new.ipynb got 10 GiB on GPU 0. GPU Guard parked old.ipynb for it.",
    ]


def test_of_equal_holders_the_first_are_named_and_may_go_ahead(world):
    holders = [world.kernel(name, 4, "busy") for name in "abcde"]

    waiting = world.kernel("x").ask(8)

    assert [holding.label for holding in waiting.reply.holders] == ["a", "b", "c"]
    assert holders[0].ask(2).outcome == ("Grant", None)
