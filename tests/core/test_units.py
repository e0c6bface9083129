import json
from pathlib import Path

import pytest
from traitlets import TraitError

from jupyter_gpu_guard.settings import GpuGuardSettings
from jupyter_gpu_guard.units import GIB, MIB, format_bytes, format_duration, parse_bytes


@pytest.mark.parametrize("text", ["8G", "8 GB", "8gib", " 8192M ", "8.0 GiB", "0.0078125T"])
def test_sizes_are_read_as_people_type_them(text):
    assert parse_bytes(text) == 8 * GIB


@pytest.mark.parametrize("text", ["", "8", "G", "-1G", "8 parsecs", "1e999G", "9" * 5000 + "G"])
def test_nonsense_is_no_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_bytes(text)


def test_sizes_and_durations_are_written_briefly():
    sizes = [300 * MIB, 1023 * MIB, int(17.24 * GIB), None]
    assert list(map(format_bytes, sizes)) == ["300 MiB", "1 GiB", "17.2 GiB", "an unknown amount"]
    assert list(map(format_duration, [-1, 119, 3 * 3600, 3e5])) == ["0 s", "1 min", "3 h", "3 days"]


def test_size_settings_take_numbers_and_units():
    settings = GpuGuardSettings(warn_below_bytes="2GiB", idle_min_bytes="1024")
    assert (settings.warn_below_bytes, settings.idle_min_bytes) == (2 * GIB, 1024)
    with pytest.raises(TraitError, match="such as '2GiB'"):
        settings.idle_min_bytes = "plenty"


def test_sizes_read_as_they_do_in_the_page():
    """The page's tests read the same file."""
    cases = json.loads(Path(__file__).with_name("sizes.json").read_bytes())
    assert [[size, format_bytes(size)] for size, _ in cases] == cases
