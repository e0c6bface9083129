import pytest
from diagnosis.machines import NOW, gib, kernel, kinds, machine

from jupyter_gpu_guard.room.remedies import remedies_for_room
from jupyter_gpu_guard.room.wording import describe_holder


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (kernel("a", 22, releasable=9), ["release", "restart"]),
        (kernel("a", 22, releasable=1), ["restart"]),
        (kernel("a", 22, actions=("park", "restart")), ["park", "restart"]),
        (kernel("a", 22, preallocated=True), ["grow_on_demand", "restart"]),
        (kernel("a", 22, releasable=9, state="busy"), ["wait"]),
        (kernel("a", 22, kind="leftover", actions=("end",)), ["end"]),
        (kernel("a", 22, kind="leftover", actions=("end",), state="busy"), ["wait"]),
        (kernel("a", 22, kind="other_user", actions=("ask",), state="unknown"), ["wait", "ask"]),
        (kernel("a", 22, kind="terminal", actions=()), ["wait"]),
    ],
)
def test_only_what_would_help_is_offered_gentlest_first(rival, expected):
    state = machine(rival)
    remedies = remedies_for_room(state, state.gpus[0], gib(8), "mine", state.gpus)
    assert [remedy.kind for remedy in remedies] == expected


def test_what_is_enough_only_together_is_one_remedy():
    state = machine(kernel("a", 11, releasable=4), kernel("b", 11, releasable=4))
    first = remedies_for_room(state, state.gpus[0], gib(8), "mine")[0]
    assert kinds([first, *first.also]) == [("release", "a"), ("release", "b")]


def test_releasing_cannot_open_an_exclusive_gpu():
    state = machine(kernel("a", 22, releasable=20), exclusive=True)
    assert kinds(remedies_for_room(state, state.gpus[0], None, "mine")) == [("restart", "a")]


def test_another_gpu_must_be_allowed_and_have_room_for_everything():
    state = machine(kernel("a", 14), kernel("mine", 9), kernel("b", 10, gpu=1), count=3)

    def moves(allowed):
        remedies = remedies_for_room(state, state.gpus[0], gib(8), "mine", allowed)
        return [remedy.gpu for remedy in remedies if remedy.kind == "use_gpu"]

    assert moves(state.gpus) == ["GPU-2"]
    assert moves(state.gpus[:2]) == []


def test_a_holder_is_described_in_one_clause():
    holder = kernel("a", 0.5, label="python", origin="prep.ipynb", state="busy")
    assert describe_holder(holder, machine(holder).gpus[0], NOW) == (
        "python, left over from prep.ipynb, holds 512 MiB of 24 GiB and is busy"
    )
