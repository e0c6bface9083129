"""What other users' reports may change in a server's state."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hub.reports import IDLE_SINCE
from jupyter_gpu_guard.allowed import with_actions
from jupyter_gpu_guard.hub.client.neighbours import with_neighbours
from jupyter_gpu_guard.hub.messages import Neighbour, Share
from jupyter_gpu_guard.model import Gpu, Holder, State, Usage
from jupyter_gpu_guard.units import GIB

SEEN = Holder(
    "u1", "other_user", "owner", bytes=2, pids=(7,), usage=(Usage("GPU-a", 2),), user="owner"
)


def state(unattributed, *holders):
    return State(
        "ok", gpus=(Gpu("GPU-a", 0, "", unattributed_bytes=unattributed),), holders=holders
    )


def neighbour(user, size, **fields):
    share = {"gpu": "GPU-a", "bytes": size, "basis": "driver", "pids": (), "state": "idle"}
    share |= {"idle_bytes": size or 0, "idle_since": IDLE_SINCE}
    return Neighbour(id=user, user=user, shares=[Share(**share | fields)])


def sizes(state):
    return {holder.label: (holder.bytes, holder.usage[0].basis) for holder in state.holders}


@given(st.integers(0, 1000), st.lists(st.none() | st.integers(1, 1500), max_size=6))
def test_it_adds_up_and_no_possible_claim_is_crowded_out(room, claims):
    neighbours = [neighbour(f"user-{n}", size) for n, size in enumerate(claims)]

    amended = with_neighbours(state(room, SEEN), neighbours)

    rest = amended.gpus[0].unattributed_bytes
    assert rest >= 0
    assert rest + sum(holder.bytes_on("GPU-a") for holder in amended.holders) == room + SEEN.bytes
    assert amended.holder(SEEN.id) == SEEN
    shown = {holder.label: holder.bytes for holder in amended.holders}
    for number, size in enumerate(claims):
        if size and size <= room:
            assert min(size, room // len(claims)) <= shown.get(f"user-{number}", 0) <= size


def test_an_impossible_claim_takes_nothing_from_a_true_one():
    amended = with_neighbours(state(10), [neighbour("forger", 99), neighbour("owner", 9)])

    assert sizes(amended) == {"owner": (9, "driver"), "forger": (1, "lower_bound")}


@pytest.mark.parametrize("name", ["owner", "owner@example.org"], ids=["by name", "by pid"])
def test_a_user_seen_here_gains_idleness_and_keeps_the_measured_size(name):
    amended = with_neighbours(state(5, SEEN), [neighbour(name, 4, pids=[7])])

    [holder] = amended.holders
    assert (holder.label, holder.bytes, with_actions(holder).actions) == ("owner", 2, ("ask",))
    assert (holder.state, holder.idle_since) == ("idle", IDLE_SINCE)


def test_claiming_another_users_processes_changes_nothing_about_them():
    busy = neighbour("owner", 2, state="busy", idle_bytes=0, idle_since=None)

    [holder] = with_neighbours(state(0, SEEN), [neighbour("forger", 2, pids=[7]), busy]).holders

    assert (holder.label, holder.state, with_actions(holder).actions) == ("owner", "busy", ())


def test_the_idle_part_of_a_busy_user_can_be_asked_for():
    partly = neighbour("owner", 8 * GIB, state="busy", idle_bytes=3 * GIB)

    [holder] = with_neighbours(state(8 * GIB), [partly]).holders

    assert (holder.state, holder.note, with_actions(holder).actions) == (
        "busy",
        "3 GiB of it is idle.",
        ("ask",),
    )
