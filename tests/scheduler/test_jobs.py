"""A turn belongs to a job. Each rule holds for one user's notebooks, and between a Hub's users."""

import pytest
from scheduler.world import GPU, GPUS, World

from jupyter_gpu_guard.model import Gpu
from jupyter_gpu_guard.scheduler.kernels.growth import _Job
from jupyter_gpu_guard.units import GIB, MIB

GRANTED, BEHIND_GROWTH = ("Grant", None), ("Queued", "growth")


@pytest.fixture(params=[False, True], ids=["one user", "hub"])
def world(request):
    return World(hub=request.param)


def job(world, name, gib=1):
    """A kernel that has just begun a cell. It keeps what it is granted until the test uses it."""
    kernel = world.kernel(name, gib, "busy")
    kernel.guard.uses_grants, since, ask = False, world.tick_of_clock(), kernel.ask
    kernel.ask = lambda *arguments, **terms: ask(*arguments, since=since, **terms)
    return kernel


def end(world, asked):
    asked.kernel.guard.cancel(asked)
    world.settle()


def test_jobs_grow_one_at_a_time_and_the_oldest_goes_next(world):
    first, second, third = (job(world, name) for name in ("first", "second", "third"))
    growing, last, middle = first.ask(0, "growth"), third.ask(0, "growth"), second.ask(0, "growth")
    world.wait(100, step=5)
    assert (growing.outcome, middle.outcome, last.outcome) == (
        GRANTED,
        BEHIND_GROWTH,
        BEHIND_GROWTH,
    )
    end(world, growing)
    assert (middle.outcome, last.outcome) == (GRANTED, BEHIND_GROWTH)


@pytest.mark.parametrize("is_under_way", [True, False])
def test_only_an_older_job_that_is_under_way_stops_a_younger_ones_growth(world, is_under_way):
    older, younger = job(world, "older"), job(world, "younger")
    growing, asked = younger.ask(0, "growth"), older.ask(0, "growth", is_under_way=is_under_way)
    assert asked.outcome == (GRANTED if is_under_way else BEHIND_GROWTH)
    assert growing.reply.sizes == ({} if is_under_way else {GPU: 0})


def test_a_job_keeps_its_turn_to_grow_while_idle_holders_make_room_for_it(world):
    idle = world.kernel("idle", 12)
    idle.guard.obeys = False
    older, younger = job(world, "older"), job(world, "younger", 8)
    younger.ask(0, "growth")
    waiting, allocation = older.ask(0, "growth"), younger.ask(6, "allocation")
    assert (waiting.outcome, allocation.reason) == (BEHIND_GROWTH, "evicting")
    idle.guard.obeys = True
    world.wait(4)
    assert (waiting.outcome, allocation.outcome) == (BEHIND_GROWTH, GRANTED)


def test_new_memory_waits_behind_an_older_request_but_that_of_whom_it_waits_for(world):
    waiter, trainer, newcomer = job(world, "waiter"), job(world, "trainer", 16), job(world, "new")
    waiter.ask(12, "allocation")
    assert newcomer.ask(0, "growth").outcome == BEHIND_GROWTH
    assert trainer.ask(0, "growth").outcome == GRANTED


def test_a_younger_job_may_grow_when_the_older_needs_it_to_end(world):
    older, younger = job(world, "older", 8), job(world, "younger", 12)
    older.ask(0, "growth")
    growth = younger.ask(0, "growth")
    assert growth.outcome == BEHIND_GROWTH
    allocation = older.ask(8, "allocation")
    assert (allocation.outcome, growth.outcome) == (("Queued", "busy"), GRANTED)


def test_a_small_job_that_an_older_one_waits_for_is_not_kept_behind_it(world):
    world.kernel("pinned", 16, pinned=True)
    older, small = job(world, "older"), job(world, "small", 3)
    older.ask(6, "allocation")
    assert small.ask(1, "allocation").outcome == GRANTED


def test_a_long_run_wins_against_an_experiment_that_has_waited_for_longer(world):
    run = job(world, "run", 10)
    world.wait(3600, step=600)
    experiment = job(world, "experiment", 10)
    waiting = experiment.ask(8, "allocation")
    world.wait(300, step=5)
    evaluation = run.ask(8, "allocation")
    assert (evaluation.outcome, waiting.outcome) == (("Queued", "busy"), ("Deny", "deadlock"))
    experiment.state = "idle"
    world.wait(1)
    assert evaluation.outcome == GRANTED


def test_a_wait_has_no_deadline(world):
    job(world, "trainer", 20)
    asked = job(world, "new").ask(8, "allocation")
    world.wait(3000, step=8)
    assert asked.outcome == ("Queued", "busy")


def test_known_peaks_that_fit_together_run_together_and_keep_their_room(world):
    first, second, third = (job(world, name) for name in ("first", "second", "third"))
    peaks = [kernel.ask(10, "peak") for kernel in (first, second, third)]
    first.gib += 10
    world.wait(1)
    first.gib -= 10  # Between two evaluations.
    world.wait(900, step=5)
    assert [peak.outcome[0] for peak in peaks] == ["Grant", "Grant", "Queued"]


def test_a_known_peak_that_could_never_be_met_is_let_try(world):
    world.kernel("pinned", 20, pinned=True)
    assert job(world, "cell").ask(8, "peak").outcome == ("Deny", "stuck")


def test_every_user_hears_what_is_reserved_and_where_the_driver_restores():
    world = World(hub=True)
    parked, other = job(world, "parked", 0), job(world, "other")
    restore = parked.ask(8, "restore", by_driver=True)
    assert (other.guard.status.reserved_by_others, other.guard.status.restoring) == (
        {GPU: 8 * GIB},
        (GPU,),
    )
    cell = other.ask(0, "estimate", timeout=0)
    assert cell.outcome == ("Queued", "restore")
    end(world, restore)
    assert (cell.outcome, other.guard.status.restoring) == (GRANTED, ())


def test_a_share_counts_those_who_would_make_room_and_evicts_nobody(world):
    world.kernel("idle", 10)
    world.kernel("pinned", 4, pinned=True)
    job(world, "trainer", 6)
    assert job(world, "loading").ask(0, "share", timeout=0).reply.sizes == {GPU: 13 * GIB}
    assert world.story == []


def test_a_caller_with_a_fallback_does_not_wait_behind_work(world):
    job(world, "trainer", 20)
    assert job(world, "conv").ask(8, "allocation", timeout=0).outcome == ("Deny", "busy")


def test_a_client_that_is_only_slow_to_answer_causes_no_denial(world):
    slow = world.kernel("slow", 20)
    slow.guard.answers = False
    asked = job(world, "new").ask(8, "allocation")
    world.wait(6)
    slow.guard.answers = True
    world.wait(4)
    assert asked.outcome == GRANTED


def test_a_denial_says_when_only_the_hosts_ram_is_short():
    world = World(ram=20)
    world.kernel("idle", 20)
    assert job(world, "new").ask(8, "allocation").reply.lacks_host_ram


@pytest.mark.parametrize(("mib_a_second", "steady_after"), [(2, 46), (40, 46), (100, None)])
def test_a_slow_leak_stops_counting_as_growth_within_a_minute(mib_a_second, steady_after):
    leak, gpu = _Job(0), Gpu(GPU, 0, "", total_bytes=24 * GIB)

    def is_steady(second):
        return leak.is_steady(gpu, second * mib_a_second * MIB, second)

    assert next(filter(is_steady, range(200)), None) == steady_after


def test_a_kernel_whose_cell_has_just_been_granted_room_is_not_asked_to_give_way():
    world = World()
    at_gate, other = job(world, "at gate", 10), job(world, "other")
    at_gate.state = "idle"  # The cell has yet to pass.
    at_gate.ask(8, "peak")
    assert (other.ask(8, "allocation").outcome, world.story) == (("Queued", "busy"), [])


def test_a_job_that_the_first_waits_for_is_not_kept_behind_those_who_wait_for_the_first(world):
    first, second = job(world, "first", 4), job(world, "second", 0)
    youngest = job(world, "youngest", 14)
    first.ask(18, "peak")
    assert second.ask(5, "restore").outcome[0] == "Queued"
    growth = youngest.ask(0, "growth")
    world.wait(2)
    assert (growth.outcome, growth.reply.sizes) == (GRANTED, {GPU: 0})


def test_a_cell_at_its_gate_makes_room_for_the_younger_job_that_it_waits_for(world):
    older, younger = job(world, "older", 10), job(world, "younger", 8)
    older.state = "idle"
    peak = older.ask(10, "peak")
    allocation = younger.ask(8, "allocation")
    assert world.story == ["older parked"]
    end(world, peak)  # Its guard now asks for the room to resume too.
    assert (allocation.outcome, older.ask(20, "restore").outcome[0]) == (GRANTED, "Queued")


@pytest.mark.parametrize("hub", [False, True])
def test_a_deadlock_is_seen_when_the_host_has_no_ram_to_park_the_idle_holder(hub):
    world = World(hub=hub, ram=16)
    world.kernel("idle", 10)
    older, younger = job(world, "older", 6), job(world, "younger", 6)
    older.ask(6, "allocation")
    assert younger.ask(0, "growth", is_under_way=True).outcome == GRANTED
    allocation = younger.ask(6, "allocation")
    world.wait(2)
    assert allocation.outcome == ("Deny", "deadlock")


def test_a_reservation_that_has_proved_too_small_holds_nobody_back(world):
    trainer, short = job(world, "trainer", 12), job(world, "short", 2)
    short.ask(8, "peak")
    evaluation = trainer.ask(6, "allocation")
    assert evaluation.outcome[0] == "Queued"
    short.ask(11, "allocation")
    assert evaluation.outcome == GRANTED


def test_the_oldest_goes_on_when_a_program_has_taken_part_of_the_room_kept_for_two(world):
    older, younger = job(world, "older", 4), job(world, "younger", 4)
    older.ask(6, "peak")
    younger.ask(6, "peak")
    world.kernel("intruder", 10, pinned=True)
    last, first = younger.ask(4, "allocation"), older.ask(4, "allocation")
    assert (first.outcome, last.outcome[0]) == (GRANTED, "Queued")


def test_two_cells_do_not_each_sit_on_room_of_the_gpu_that_the_other_waits_for(world):
    older, younger = job(world, "older"), job(world, "younger")
    older.ask(20, "peak")
    younger.ask(20, "peak", gpus=[GPUS[1]])
    first, second = older.ask(8, "allocation", gpus=[GPUS[1]]), younger.ask(8, "allocation")
    world.wait(1)
    assert GRANTED in (first.outcome, second.outcome)


def test_a_cell_keeps_its_room_on_one_gpu_while_it_allocates_on_another(world):
    first, second = job(world, "first"), job(world, "second")
    first.ask(20, "peak")
    peak, allocation = second.ask(20, "peak"), first.ask(1, "allocation", gpus=[GPUS[1]])
    assert (allocation.outcome, peak.outcome[0]) == (GRANTED, "Queued")


def test_a_cell_is_not_kept_waiting_by_another_reservation_of_its_own(world):
    queued = job(world, "queued")
    queued.ask(8, "notebook")
    queued.ask(6, "peak")
    world.kernel("intruder", 17, pinned=True)
    assert queued.ask(4, "allocation").outcome == GRANTED


@pytest.mark.parametrize("hub", [False, True])
def test_a_job_that_the_first_waits_for_is_denied_when_the_host_has_no_ram_for_it(hub):
    world = World(hub=hub, ram=16)
    world.kernel("idle", 10)
    older, younger = job(world, "older", 0), job(world, "younger", 14)
    older.ask(8, "peak")
    allocation = younger.ask(1, "allocation")
    world.wait(4)
    assert allocation.outcome == ("Deny", "stuck")


def test_a_job_grows_when_its_users_older_cell_needs_it_to_end_and_the_hub_evicts_nobody():
    world = World(hub=True, take_turns=False)
    world.kernel("another user's", 10)
    older = job(world, "older", 0)
    world.kernel("idle", 6, guard=older.guard)
    younger = world.kernel("younger", 4, "busy", guard=older.guard)
    older.ask(12, "cell")
    growth = younger.ask(0, "growth", is_under_way=True)
    world.wait(2)
    assert growth.outcome == GRANTED


def test_a_job_over_its_budget_is_not_kept_behind_one_that_waits_for_its_growth():
    world = World(hub=True, budget=4)
    over, under = job(world, "over", 6), job(world, "under")
    world.kernel("pinned", 14, pinned=True)
    over.ask(0, "growth")
    under.ask(2, "peak")
    allocation = over.ask(2, "allocation")
    world.wait(2)
    assert allocation.outcome == GRANTED


def test_a_caller_with_a_fallback_does_not_pass_an_older_allocation(world):
    job(world, "trainer", 14)
    older = job(world, "older")
    younger = world.kernel("younger", 1, "busy", guard=older.guard)
    older.ask(10, "allocation")
    assert younger.ask(6, "allocation", timeout=0).outcome[0] == "Deny"


@pytest.mark.parametrize(("gib", "kind"), [(0, "growth"), (1, "allocation")])
def test_a_job_is_not_kept_behind_its_users_older_one_while_another_users_waits_too(gib, kind):
    world = World(hub=True)
    older = job(world, "older", 8)
    younger = world.kernel("younger", 2, "busy", guard=older.guard)
    others = job(world, "another user's", 13)
    others.ask(3, "allocation")
    older.ask(3, "allocation")
    assert younger.ask(gib, kind, is_under_way=True).outcome == GRANTED


@pytest.mark.parametrize(("on_second_gpu", "outcome"), [("trainer", "Queued"), ("older", "Deny")])
def test_a_deadlock_across_gpus_is_told_from_a_wait_behind_work(world, on_second_gpu, outcome):
    older, younger = job(world, "older", 12), job(world, "younger", 10)
    world.kernel("younger", 2, "busy", guard=younger.guard, gpu=GPUS[1])
    guard = older.guard if on_second_gpu == "older" else None
    world.kernel(on_second_gpu, 20, "busy", guard=guard, gpu=GPUS[1])
    first, second = older.ask(6, "allocation"), younger.ask(6, "allocation", gpus=[GPUS[1]])
    world.wait(4)
    assert (first.outcome[0], second.outcome[0]) == ("Queued", outcome)


def test_a_restore_does_not_wait_for_the_reservation_of_a_job_that_waits_behind_it(world):
    trainer, parked, later = job(world, "trainer", 4), job(world, "parked", 0), job(world, "later")
    restore = parked.ask(4, "restore", by_driver=True, needs_quiet=True)
    later.ask(2, "peak")
    trainer.state = "idle"
    world.wait(2)
    later.ask(0, "growth", is_under_way=True)
    world.wait(4)
    assert restore.outcome == GRANTED
