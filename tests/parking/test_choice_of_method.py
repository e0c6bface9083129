"""Tensors come first. The driver parks only what they cannot, and only with consent."""

import subprocess

import pytest
from support.cells import hold, take
from support.parking import IMMOVABLE, parkable
from support.terminal import COMMAND, typed
from support.waiting import eventually

#: Only the search that a park makes finds this.
HIDDEN = "import gc; gc.freeze()"


@pytest.fixture
def server(share_server):
    return share_server()


def immovable(server, gib):
    server.notebook("A.ipynb").run(f"{hold(gib)}\n{IMMOVABLE}")
    return server.holder("A.ipynb", lambda h: "CuPy" in str(h["kernel"]), state="idle")


def parked_by(server):
    return server.holder("A.ipynb", state="parked")["kernel"]["parked_by"]


def test_with_no_method_the_driver_parks_only_what_tensors_cannot(server):
    server.request("PATCH", "preferences", {"park_consent": True})
    notebook, holder = parkable(server, "A.ipynb", 1)
    assert server.act(holder, "park", method="swap").status_code == 400
    for cell, method in (("pass", "tensors"), (HIDDEN, "driver"), (IMMOVABLE, "driver")):
        notebook.run(cell)
        server.do(server.holder("A.ipynb", state="idle"), "park")
        assert parked_by(server) == method


def test_a_refusal_gives_the_reason_and_then_what_is_left(server):
    _, holder = parkable(server, "A.ipynb", 1, then=HIDDEN)

    for _ in ("found by the park", "known beforehand"):
        refusal = server.act(server.holder("A.ipynb", state="idle"), "park").json()
        assert refusal["reason"] == "not_allowed"
        assert refusal["message"].startswith("gc.freeze() hides its tensors.")
        assert refusal["message"].endswith("needs your consent.")

    traits = server.holder("A.ipynb", lambda h: "park" not in h["actions"], state="idle")["kernel"]
    assert ("gc.freeze()" in traits["tensors_refusal"], traits["needs_park_consent"]) == (
        True,
        True,
    )
    assert "turned off" not in server.act(holder, "park", method="driver").json()["message"]


def test_an_explanation_says_why_tensors_cannot_move_and_offers_the_driver(server):
    holder = immovable(server, 9)
    notebook = server.notebook("B.ipynb")

    notebook.run(take("x", 4), fails=True)

    finding = eventually(lambda: notebook.info()["diagnosis"])
    assert f"cannot be moved. {holder['kernel']['tensors_refusal']}" in finding["summary"]
    remedy = finding["remedies"][0]
    assert (remedy["label"], remedy["method"]) == ("Park A.ipynb with the driver", "driver")


def test_the_command_asks_for_consent_only_in_a_terminal(server):
    immovable(server, 1)

    command = [*COMMAND, "park", "A.ipynb"]
    script = subprocess.run(command, env=server.env, input="y\n", capture_output=True, text=True)
    assert "--GpuGuard.allow_park=True" in script.stderr

    for answer, status in (("n", 1), ("y", 0)):
        assert not server.get("preferences")["park_consent"]
        result = typed(answer, "park", "A.ipynb", env=server.env)
        assert (result.returncode, "variables are lost" in result.stderr) == (status, True)
    assert parked_by(server) == "driver"
