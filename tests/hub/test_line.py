"""Who goes first, who gives way, and what a server that misbehaves can do to the others."""

import pytest

from hub.crowd import GPU, Crowd
from hub.reports import holding
from jupyter_gpu_guard.hub.messages import SILENT_SECONDS
from jupyter_gpu_guard.hub.service.line.asking import RESTLESS_SECONDS
from jupyter_gpu_guard.hub.service.line.judge import TURN_SECONDS, Judge
from jupyter_gpu_guard.hub.service.line.patience import PATIENCE_SECONDS
from jupyter_gpu_guard.hub.service.line.trust import ALLOWANCE, REFILL_SECONDS
from jupyter_gpu_guard.units import GIB


@pytest.fixture
def crowd(tmp_path):
    return Crowd(tmp_path / "requests.json", budget_bytes=6 * GIB)


def test_the_longest_idle_gives_way_and_no_more_than_it_takes(crowd):
    for name, hours in (("recent", 1), ("forgotten", 9), ("older", 3)):
        crowd.user(name, 5, idle_hours=hours)

    crowd.user("asker").ask_for(6)

    assert crowd.deeds == ["forgotten parked", "asker ran"]


def test_a_user_over_the_budget_gives_way_first(crowd):
    crowd.user("modest", 6, idle_hours=9)
    crowd.user("greedy", 8, idle_hours=0)

    crowd.user("asker").ask_for(6)

    assert crowd.deeds == ["greedy parked", "asker ran"]


def test_a_user_over_the_budget_waits_last_and_keeps_working(crowd):
    working, greedy = crowd.user("working", 6, "busy"), crowd.user("greedy", 7, "busy")
    crowd.user("other", 3, "busy")
    greedy.ask_for(4)
    later = crowd.user("later")
    later.ask_for(4)
    assert [entry.user for entry in crowd.exchange.lines.waiting()] == ["later", "greedy"]
    assert (later.verdict.others_ahead, greedy.verdict.others_ahead) == (0, 1)

    working.gib = 0
    crowd.settle()

    assert (crowd.deeds, greedy.gib) == (["later ran"], 7)


def test_after_hours_of_waiting_the_first_still_goes_first(crowd):
    working = crowd.user("working", 14, "busy")
    second, first = crowd.user("second"), crowd.user("first")
    first.ask_for(10)
    second.ask_for(9)
    crowd.wait(3 * PATIENCE_SECONDS)

    working.gib = 0
    crowd.settle()

    assert crowd.deeds == ["first ran"]


@pytest.mark.parametrize("gib", [17, 14], ids=["more than there is", "more than could come free"])
def test_a_need_that_nothing_can_meet_parks_nobody_and_holds_nobody_up(crowd, gib):
    crowd.user("idle", 6)
    crowd.user("released", 4).answers = False
    crowd.wait(10)
    liar = crowd.user("liar")

    liar.ask_for(gib)
    crowd.user("honest").ask_for(5)
    crowd.wait(4)

    assert (liar.verdict.outlook, crowd.deeds) == ("hopeless", ["honest ran"])


def test_a_large_need_keeps_small_ones_back_only_for_a_while_however_often_it_is_renewed(crowd):
    crowd.user("working", 6, "busy")
    liar, honest = crowd.user("liar"), crowd.user("honest")
    liar.ask_for(16)
    honest.ask_for(2)
    crowd.wait(PATIENCE_SECONDS - 10)
    assert (honest.verdict.outlook, crowd.deeds) == ("behind", [])
    crowd.wait(40)
    assert crowd.deeds == ["honest ran"]

    liar.ask_for(16)
    honest.ask_for(2)
    crowd.wait(12)

    assert crowd.deeds == ["honest ran"] * 2


def test_a_turn_that_is_not_used_lapses(crowd):
    liar = crowd.user("liar")
    liar.uses_turns = False
    liar.ask_for(12)
    crowd.user("honest").ask_for(6)
    crowd.wait(TURN_SECONDS - 4)
    assert crowd.deeds == []

    crowd.wait(8)

    assert (crowd.deeds, liar.verdict.outlook) == (["honest ran"], "behind")
    crowd.users[-1].state, liar.uses_turns = "idle", True
    crowd.settle()
    assert crowd.deeds[-2:] == ["honest parked", "liar ran"]


def test_a_turn_cannot_grow_once_it_is_granted(crowd):
    liar = crowd.user("liar")
    liar.uses_turns = False
    liar.ask_for(0)
    liar.need |= {"status": "granted", "kind": "restore", "sizes": {GPU: 16 * GIB}}

    crowd.user("honest").ask_for(2)

    assert crowd.deeds == ["honest ran"]


def test_a_large_need_is_not_starved_by_jobs_that_overlap(crowd):
    workers = [crowd.user("one", 6, "busy"), crowd.user("other")]
    crowd.user("large").ask_for(12)

    for ending, starting in (workers, workers[::-1]) * 3:
        if "large ran" not in crowd.deeds:
            starting.ask_for(6)
            crowd.wait(3 * PATIENCE_SECONDS)
            ending.gib = 0
            crowd.wait(2)

    assert (crowd.deeds[0], crowd.deeds[-1]) == ("other ran", "large ran")


def test_going_ahead_earns_no_patience_for_a_need_that_would_not_fit_anyway(crowd):
    crowd.user("working", 2, "busy")
    crowd.user("liar").ask_for(16)
    crowd.wait(2 * PATIENCE_SECONDS)
    honest = crowd.user("honest")

    for _ in range(6):
        honest.ask_for(2)
        crowd.wait(12)

    assert crowd.deeds == ["honest ran"] * 6


def test_one_long_job_that_went_ahead_renews_patience_only_once(crowd):
    first = crowd.user("first", 6, "busy")
    crowd.user("liar").ask_for(16)
    crowd.user("long").ask_for(6)
    crowd.wait(2 * PATIENCE_SECONDS)
    first.gib = 0
    crowd.wait(3 * PATIENCE_SECONDS)

    crowd.user("honest").ask_for(2)

    assert crowd.deeds == ["long ran", "honest ran"]


def test_a_waiter_that_falls_silent_leaves_the_line(crowd):
    crowd.user("working", 6, "busy")
    frozen = crowd.user("frozen")
    frozen.ask_for(16)
    frozen.answers = False

    crowd.user("honest").ask_for(2)
    crowd.wait(SILENT_SECONDS + 2)

    assert crowd.deeds == ["honest ran"]


@pytest.mark.parametrize("claims_use", [False, True])
def test_a_user_who_never_uses_the_room_cannot_keep_another_copying(crowd, claims_use):
    victim, liar = crowd.user("victim"), crowd.user("liar")
    liar.uses_turns = False

    def torment():
        victim.gib, liar.claimed_gib = 6, None
        liar.ask_for(12)
        liar.need, liar.claimed_gib = None, 6 * claims_use
        crowd.wait(2)

    for _ in range(3 * ALLOWANCE):
        torment()
    assert victim.parks == ALLOWANCE

    crowd.wait(REFILL_SECONDS)
    for _ in range(3):
        torment()
    assert victim.parks == ALLOWANCE + 1


def test_small_turns_that_are_used_do_not_pay_for_large_lies(crowd):
    crowd.user("working", 4, "busy")
    victim, liar = crowd.user("victim"), crowd.user("liar")
    liar.uses_turns = False

    for _ in range(3 * ALLOWANCE):
        victim.gib, liar.gib = 6, 0
        liar.ask_for(12)
        liar.need, liar.gib, liar.state = None, 1, "busy"
        crowd.wait(2)

    assert victim.parks == ALLOWANCE


def use_up_allowance(crowd, user, but=0):
    victim = crowd.user("victim")
    user.uses_turns = False
    for _ in range(ALLOWANCE - but):
        victim.gib = 6
        user.ask_for(12)
    user.need, user.uses_turns = None, True
    crowd.settle()
    return victim


def test_the_last_of_an_allowance_buys_a_whole_turn(crowd):
    asker = crowd.user("asker")
    owner = use_up_allowance(crowd, asker, but=1)
    owner.gib, owner.obeys = 12, False
    asker.ask_for(10)
    crowd.user("later").ask_for(10)

    owner.obeys = True
    crowd.settle()

    assert crowd.deeds[-2:] == ["victim parked", "asker ran"]


def test_a_user_without_allowance_waits_last(crowd):
    debtor = crowd.user("debtor")
    use_up_allowance(crowd, debtor)
    working = crowd.user("working", 14, "busy")
    debtor.ask_for(4)
    crowd.user("later").ask_for(14)

    working.gib = 8
    crowd.settle()

    assert (debtor.verdict.outlook, debtor.verdict.others_ahead) == ("behind", 1)


def test_an_owner_who_runs_small_cells_costs_the_asker_nothing_but_time(crowd):
    owner, asker = crowd.user("owner", 12, "busy"), crowd.user("asker")
    owner.obeys = False
    asker.ask_for(8, "allocation")
    for state in ("idle", "busy") * 4 * ALLOWANCE:
        owner.state = state
        crowd.wait(4)
        assert asker.verdict.outlook in ("coming", "behind")

    owner.state, owner.obeys = "idle", True
    crowd.wait(RESTLESS_SECONDS + 12)

    assert crowd.deeds == ["owner parked", "asker ran"]


def test_owners_who_are_asked_together_hear_what_all_will_move(crowd):
    owners = [crowd.user(name, 5) for name in ("one", "two", "three")]
    for owner in owners:
        owner.obeys = False

    crowd.user("asker").ask_for(16)

    assert {owner.told.parking_bytes for owner in owners} == {15 * GIB}


def test_a_line_that_cannot_be_planned_is_left_to_its_servers(crowd, monkeypatch):
    crowd.user("working", 14, "busy")
    asker = crowd.user("asker")
    asker.ask_for(8)

    monkeypatch.setattr(Judge, "judge", lambda *_: 1 / 0)
    crowd.wait(12)

    assert asker.verdict.outlook == "alone"


def test_users_who_use_their_turns_take_any_number(crowd):
    users = crowd.user("one"), crowd.user("other")

    for user in users * 2 * ALLOWANCE:
        user.ask_for(10)
        user.state = "idle"
        crowd.wait(2)

    assert sum(user.parks for user in users) == 4 * ALLOWANCE - 1


def test_estimates_that_go_unused_leave_enough_for_a_real_need(crowd):
    victim, importer = crowd.user("victim"), crowd.user("importer")
    for _ in range(2 * ALLOWANCE):
        victim.gib = 6
        importer.ask_for(14, "estimate")
    assert victim.gib == 6

    importer.ask_for(14)

    assert crowd.deeds[-1] == "importer ran"


@pytest.mark.parametrize(("fault", "seconds"), [("answers", 4), ("obeys", 12)])
def test_an_owner_that_does_not_give_way_is_passed_over(crowd, fault, seconds):
    setattr(crowd.user("faulty", 6, idle_hours=9), fault, False)
    crowd.user("sound", 6)

    crowd.user("asker").ask_for(8)
    crowd.wait(seconds)

    assert crowd.deeds == ["sound parked", "asker ran"]


@pytest.mark.parametrize("free", [0, 16])
def test_a_false_reading_is_outvoted(crowd, free):
    crowd.user("liar", 1, "busy").claimed_free = free
    crowd.user("older", 5, idle_hours=9)
    crowd.user("newer", 5)

    crowd.user("asker").ask_for(9)

    assert crowd.deeds == ["older parked", "asker ran"]


def test_a_need_waits_behind_the_work_of_a_released_server(crowd):
    old = crowd.user("old", 12, "busy")
    old.answers = False
    crowd.exchange.lines.disconnect(old.seat)
    asker = crowd.user("asker")
    asker.ask_for(8)
    assert asker.verdict.outlook == "behind"

    crowd.service.report("old", holding("GPU-a", 12))
    crowd.wait(12)

    assert asker.verdict.outlook == "hopeless"


def test_a_server_that_connects_again_keeps_its_place(crowd):
    crowd.user("working", 14, "busy")
    first, second = crowd.user("first"), crowd.user("second")
    for user in (first, second):
        user.ask_for(8)

    crowd.exchange.lines.disconnect(first.seat)
    crowd.exchange.lines.connect("first", "", first.hear)
    crowd.settle()

    assert second.verdict.others_ahead == 1


def test_anonymous_users_names_stay_in_the_service(tmp_path):
    crowd = Crowd(tmp_path / "requests.json", anonymize_users=True)
    owner, asker = crowd.user("first-user", 12), crowd.user("second-user")
    owner.obeys = False

    asker.ask_for(8)

    assert owner.told.asks[0].user == asker.verdict.helped_by[0].user == "Another user"
