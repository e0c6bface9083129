"""Nothing automatic touches a notebook that may be pinned."""

import json

import pytest
from support.cells import hold
from support.waiting import eventually

from jupyter_gpu_guard.preferences import Preferences
from jupyter_gpu_guard.settings import GpuGuardSettings


def test_the_idle_policy_spares_every_notebook_until_the_file_is_repaired(
    start_server, simulator, tmp_path
):
    path = tmp_path / "home" / "data" / "gpu-guard" / "preferences.json"
    path.parent.mkdir(parents=True)
    pins = {str(tmp_path / "home" / "notebooks" / "pinned.ipynb"): {"pinned": True}}
    path.write_text(json.dumps({"version": 2, "notebooks": pins}))
    policy = ("idle_timeout=1", "idle_action=shutdown", "idle_grace=0")
    server = start_server(simulator, *(f"--GpuGuard.{setting}" for setting in policy))
    pinned, other = server.notebook("pinned.ipynb"), server.notebook("other.ipynb")
    for notebook in (pinned, other, server.notebook(None)):
        notebook.run(hold(1))

    def shut_down():
        return [entry["paths"] for entry in server.journal() if entry["result"] == "done"]

    # A kernel with no notebook has no stored pin, and it was the last to go idle.
    eventually(lambda: [] in shut_down())
    assert shut_down() == [[]]
    assert str(path) in server.holder("other.ipynb")["note"]
    assert server.log.count(f"Cannot read {path}") == 1

    path.write_text(json.dumps({"version": 1, "notebooks": pins}))

    eventually(lambda: shut_down() == [[], ["other.ipynb"]])
    assert (pinned.info()["pinned"], server.holder("pinned.ipynb")["note"]) == (True, None)


@pytest.mark.parametrize(
    "content",
    ["", "{not json", '{"version": 2}', '{"version": 1, "notebooks": []}'],
)
def test_a_file_whose_pins_cannot_be_read_is_named(content, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    assert Preferences(GpuGuardSettings()).problem is None
    (path := tmp_path / "gpu-guard" / "preferences.json").parent.mkdir()
    path.write_text(content)
    assert str(path) in Preferences(GpuGuardSettings()).problem
