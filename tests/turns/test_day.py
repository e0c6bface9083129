"""A day of real work on one server. ``tests/hub/test_turns.py`` has it among a Hub's users."""

import pytest
from support.day import CARD_BYTES, Day
from support.turns import leave_free, turns_taken


@pytest.mark.timeout(900)  # Only for an endless loop. It notices a standstill by itself.
def test_a_day_of_work(server):
    leave_free(server.simulator, CARD_BYTES)
    Day([server], seed=4).live_through()
    assert {action for action, _ in turns_taken(server)} == {"release", "park"}
