"""An explanation follows the present."""

import pytest
from support.cells import hold, take
from support.waiting import eventually

from jupyter_gpu_guard.units import GIB


@pytest.fixture
def server(share_server):
    return share_server()


def explained(notebook, where=lambda finding: True):
    def found():
        explanations = notebook.info()["explanations"]
        assert len(explanations) == 1
        assert where(explanations[0]["finding"]), explanations
        return explanations[0]

    return eventually(found)


def remedies(finding):
    return [(remedy["kind"], remedy["holder"]) for remedy in finding["remedies"]]


def test_remedies_follow_the_holders_until_the_shortage_is_over(server):
    first, failing = server.notebook("A.ipynb"), server.notebook("B.ipynb")
    first.run(hold(2, cache=7))
    holder = server.holder("A.ipynb", state="idle")
    cell = failing.run(take("batch", 5), fails=True)
    explanation = explained(failing, lambda f: ("release", holder["id"]) in remedies(f))
    assert (explanation["source"], explanation["execution_count"]) == (take("batch", 5), 1)

    # What it printed says no more than its error did, so it is not judged again.
    body = {"text": f"CUDA warning\n{cell.error}", "source": take("batch", 5), "execution_count": 1}
    server.request("POST", f"kernels/{failing.kernel_id}/output", body)
    assert explained(failing)["id"] == explanation["id"]

    first.restart()
    over = explained(failing, lambda finding: finding["shortage"]["over"])["finding"]
    assert (over["summary"], over["remedies"]) == (
        "There is room now: GPU 0 has 10.7 GiB free.",
        [],
    )

    first.run(hold(8))
    again = server.holder("A.ipynb", state="idle")
    offered = [("park", again["id"]), ("restart", again["id"])]
    finding = explained(failing, lambda finding: remedies(finding) == offered)["finding"]
    assert "A.ipynb holds 8.3 of 11 GiB" in finding["summary"]

    server.do(again, "shutdown")
    failing.run(take("batch", 5))
    assert eventually(lambda: failing.info()["explanations"] == [])


def test_a_drop_is_no_longer_offered_once_the_variable_has_gone(server):
    notebook = server.notebook("A.ipynb")
    notebook.run(hold(8))
    notebook.run(take("batch", 5), fails=True)
    explained(notebook, lambda finding: "drop" in dict(remedies(finding)))

    notebook.run("del model")

    explanation = explained(notebook, lambda finding: "drop" not in dict(remedies(finding)))
    assert notebook.change(explanation_dismissed=explanation["id"]).json()["explanations"] == []


def test_a_death_for_lack_of_room_says_when_there_is_room_and_goes_with_the_next_cell(server):
    server.simulator.occupy(int(10.2 * GIB))
    notebook = server.notebook("A.ipynb")
    notebook.run(hold(0.1))
    server.holder("A.ipynb", lambda holder: holder["memory"], state="idle")
    fatal = b"Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n"
    notebook.start(f"import os; os.write(2, {fatal!r}); os.abort()")
    crash = eventually(lambda: (info := notebook.info())["crashed"] and info["diagnosis"])
    assert crash["summary"].startswith("The GPU is full")

    server.simulator.vacate()

    eventually(lambda: notebook.info()["diagnosis"]["summary"].startswith("There is room now"))
    assert not notebook.info()["diagnosis_dismissed"]
    notebook.connect()
    notebook.run(hold(1))
    eventually(lambda: notebook.info()["diagnosis_dismissed"])
