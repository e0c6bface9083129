"""The example's Hub with real servers, under separate Unix users where the tests run as root."""

import re
from datetime import datetime, timezone

import psutil
import pytest
import requests
from support.cells import CONTEXT
from support.parking import IMMOVABLE
from support.waiting import eventually

from hub import stories
from hub.accounts import CAN_ADD_USERS
from hub.deployment import running_hub
from hub.stories import HELD, SECRET
from jupyter_gpu_guard.simulator.control import CONTEXT_BYTES
from jupyter_gpu_guard.units import GIB


@pytest.fixture(scope="module")
def hub():
    with running_hub(unix_users=CAN_ADD_USERS, with_lab=False) as hub:
        for role in ("owner", "asker"):
            hub.spawn(role)
        yield hub


@pytest.fixture(scope="module")
def owner(hub):
    return hub.server("owner")


@pytest.fixture(scope="module")
def asker(hub):
    server = hub.server("asker")
    server.notebook("waiting.ipynb").run("")
    return server


@pytest.fixture(scope="module")
def notebook(owner):
    return owner.notebook(f"{SECRET}.ipynb")


@pytest.fixture
def held(hub, notebook, asker):
    """The owner's idle notebook, as the asker sees it."""
    before = datetime.now(timezone.utc)
    stories.fill_cache(notebook)
    shown = stories.askable(asker, used_after=before)
    # The asker reads the size for itself, and the owner's report may still have an earlier one.
    eventually(lambda: hub.metric("user_idle_bytes", "owner") == HELD)
    return shown


def test_another_user_appears_by_name_and_total_only(hub, owner, asker, held):
    assert held["label"] == held["user"] == hub.names["owner"]
    assert asker.state()["budget_bytes"] == 4 * GIB
    stories.assert_adds_up(asker)

    assert SECRET in stories.everything_shown_by(owner)
    for shown in (stories.everything_shown_by(asker), hub.service("admin", "GET", "admin").text):
        assert SECRET not in shown
        assert "ipykernel_launcher" not in shown
    if CAN_ADD_USERS:
        assert psutil.Process(held["pids"][0]).username() == hub.names["owner"]


def test_a_user_reaches_neither_anothers_holder_nor_their_server(hub, owner, asker, held):
    stories.assert_untouchable(asker, held)
    kernel = owner.holder(kind="kernel")
    assert asker.act(kernel, "shutdown", force=True).status_code == 404
    url = f"{owner.url}gpu-guard/api/v1/state"
    assert requests.get(url, headers=hub.auth("asker")).status_code == 403
    assert requests.get(url).status_code == 403

    assert hub.nodes["node-1"].used_bytes() == HELD


def test_the_asker_asks_the_owner_releases_and_the_askers_cell_runs(
    hub, owner, asker, notebook, held
):
    waiting = asker.notebook("next.ipynb")
    waiting.run(stories.allocation(5), fails=True)

    assert asker.act(held, "ask", needed_bytes=1).json()["reason"] == "has_room"
    assert asker.act(held, "ask", gpus=["GPU-other"]).status_code == 404
    asker.do(held, "ask", note="<b>soon</b> \ud83d", needed_bytes=5 * GIB)
    assert asker.act(held, "ask").json()["reason"] == "already_asked"
    asker.holder(kind="other_user", progress="Asked, with no answer yet.")
    [request] = stories.incoming(owner)
    assert request["choices"] == ["release", "park", "keep"]
    assert request["needed_bytes"] == 5 * GIB
    assert request["offers"] == [
        {"choice": "release", "freed_bytes": 9 * GIB, "enough": True},
        {"choice": "park", "freed_bytes": HELD - CONTEXT, "enough": True},
    ]
    assert (request["asker"], request["note"]) == (hub.names["asker"], "<b>soon</b> ?")
    assert stories.answer(asker, request, "release").status_code == 404
    assert stories.answer(owner, request, "release").json()["freed_bytes"] == 9 * GIB

    assert stories.latest_answer(asker)["message"] == f"{hub.names['owner']} released 9 GiB."
    assert stories.answer(owner, request, "release").status_code == 404
    waiting.run(stories.allocation(5))
    assert SECRET not in stories.everything_shown_by(asker)
    assert notebook.value("hasattr(sys, 'last_value')")
    waiting.shut_down()


def test_an_asker_who_got_too_little_asks_again_at_once(hub, owner, asker, notebook, held):
    before = datetime.now(timezone.utc)
    live, cached = stories.allocation(8), stories.allocation(1)
    notebook.run(f"torch.cuda.empty_cache()\n{live}; weights = x\n{cached}; del x")
    shown = stories.askable(asker, used_after=before)
    needed = asker.state()["gpus"][0]["free_bytes"] + 2 * GIB

    asker.do(shown, "ask", needed_bytes=needed)
    [request] = stories.incoming(owner)
    assert [offer["enough"] for offer in request["offers"]] == [False, True]
    assert stories.answer(owner, request, "release").ok

    eventually(lambda: asker.get("requests")["outgoing"][-1]["shortfall_bytes"] == GIB)
    assert stories.latest_answer(asker)["message"].endswith("1 GiB. That is 1 GiB too little.")
    asker.do(shown, "ask", needed_bytes=needed)
    stories.incoming(owner)
    notebook.run("del weights; torch.cuda.empty_cache()")
    eventually(lambda: asker.get("requests")["outgoing"][-1]["shortfall_bytes"] == 0)


def test_an_owner_may_answer_by_moving_tensors_with_no_setting(hub, owner, notebook, held):
    hub.ask_without_server("admin", held["usage"][0]["gpu"])
    [request] = stories.incoming(owner)

    assert stories.answer(owner, request, "park").json()["freed_bytes"] == HELD - CONTEXT

    assert owner.holder(state="parked")["kernel"]["parked_by"] == "tensors"
    notebook.run("pass")


def test_the_admins_release_is_carried_out_and_journaled(hub, owner, held):
    before = len(owner.journal())
    assert hub.demand("owner", held["usage"][0]["gpu"], "release").ok

    eventually(lambda: hub.metric("user_bytes", "owner") == CONTEXT_BYTES)
    admin = hub.names["admin"]
    entry = eventually(lambda: [e for e in owner.journal()[before:] if e["actor"] == admin])[-1]
    assert (entry["action"], entry["why"]) == ("release", "hub_request")
    assert entry["freed_bytes"] == 9 * GIB
    eventually(lambda: not owner.get("requests")["incoming"])


def test_the_admins_park_moves_tensors_with_no_setting(hub, owner, notebook, held):
    eventually(lambda: 'value="park"' in hub.service("admin", "GET", "admin").text)

    hub.demand("owner", held["usage"][0]["gpu"], "park")

    assert owner.holder(kind="kernel", state="parked")["kernel"]["parked_by"] == "tensors"
    eventually(lambda: " parked " in hub.table("users")[0])
    notebook.run("pass")


def test_the_admins_park_uses_the_driver_only_with_consent(hub, owner, notebook, held):
    gpu = held["usage"][0]["gpu"]
    notebook.run(IMMOVABLE)
    owner.holder(kind="kernel", state="idle", where=lambda h: "park" not in h["actions"])
    eventually(lambda: "Nothing here can be parked" in hub.table("users")[0])
    assert 'value="park"' not in hub.service("admin", "GET", "admin").text

    hub.demand("owner", gpu, "park")
    eventually(lambda: "has not allowed the kind of parking" in hub.table("users")[0])
    assert hub.nodes["node-1"].used_bytes() >= HELD

    owner.request("PATCH", "preferences", {"allow_park": True})
    owner.holder(kind="kernel", where=lambda holder: "park" in holder["actions"])
    hub.demand("owner", gpu, "park")
    assert owner.holder(kind="kernel", state="parked")["kernel"]["parked_by"] == "driver"
    eventually(lambda: hub.metric("user_bytes", "owner") is None)
    eventually(lambda: hub.names["owner"] in "".join(hub.table("parked")))
    assert notebook.value("torch.cuda.is_available()")
    owner.request("PATCH", "preferences", {"allow_park": False})
    notebook.restart()


def test_the_admins_requests_leave_a_pinned_notebook_alone(hub, notebook, held):
    notebook.change(pinned=True)

    hub.demand("owner", held["usage"][0]["gpu"], "release")

    eventually(lambda: hub.table("requests")[0].endswith("has pinned that notebook."))
    assert hub.nodes["node-1"].used_bytes() == HELD
    notebook.change(pinned=False)


def test_a_release_that_frees_nothing_leaves_a_request_open_and_any_other_way_ends_it(
    hub, owner, asker, notebook, held
):
    before = datetime.now(timezone.utc)
    notebook.run(stories.allocation(9))
    hub.ask_without_server("remote", stories.askable(asker, before)["usage"][0]["gpu"])
    [request] = stories.incoming(owner)
    eventually(lambda: stories.incoming(owner)[0]["choices"] == ["park", "keep"])

    assert stories.answer(owner, request, "release").json()["reason"] == "nothing_freed"
    assert stories.incoming(owner)

    notebook.run("del x; torch.cuda.empty_cache()")
    eventually(lambda: hub.table("requests")[0].endswith("server released 9 GiB."))
    assert not owner.get("requests")["incoming"]


def test_a_request_waits_while_its_owner_works_and_ends_with_the_memory(hub, owner, notebook, held):
    hub.ask_without_server("bystander", held["usage"][0]["gpu"])
    [request] = stories.incoming(owner)
    notebook.start("import threading; threading.Event().wait()")
    owner.holder(kind="kernel", state="busy")
    assert stories.answer(owner, request, "release").json()["reason"] == "busy"
    assert hub.nodes["node-1"].used_bytes() == HELD

    notebook.restart()

    eventually(lambda: "no longer holds memory" in hub.table("requests")[0])
    assert not owner.get("requests")["incoming"]


def test_panels_carry_on_without_the_service_which_refills_by_itself(hub, asker, held):
    hub.process.suspend()  # Keeps the Hub from restarting the service at once.
    try:
        hub.service_process().kill()
        asker.holder(kind="other_user", bytes=HELD, actions=[])
        assert asker.state()["status"] == "ok"
    finally:
        hub.process.resume()

    stories.askable(asker)
    eventually(lambda: hub.metric("user_idle_bytes", "owner") == HELD)
    assert 1 <= hub.log.count("Cannot report GPU use") <= 2  # At most once for each server.
    assert not re.search('File ".*jupyter_gpu_guard', hub.log)
