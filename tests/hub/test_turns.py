"""Users take turns on a real Hub, under separate Unix accounts where the tests run as root."""

import re
import subprocess
import time
from contextlib import contextmanager

import nbformat
import pytest
from support import day
from support.cells import CONTEXT, hold
from support.turns import UNTIL_DONE, leave_free, ready, turns_taken, waiting
from support.waiting import eventually

from hub import stories
from hub.accounts import CAN_ADD_USERS
from hub.deployment import running_hub, text_of
from jupyter_gpu_guard.kernels.cells import BETWEEN_CELLS_SECONDS
from jupyter_gpu_guard.units import GIB

PIN_SECONDS = 3


@pytest.fixture(scope="module")
def hub():
    with running_hub(
        unix_users=CAN_ADD_USERS, take_turns=True, pin_timeout=PIN_SECONDS, with_lab=False
    ) as hub:
        yield hub


@pytest.fixture(scope="module")
def servers(hub):
    roles = ("owner", "asker", "bystander")
    for role in roles:
        hub.spawn(role)
    return {role: hub.server(role) for role in roles}


@pytest.fixture(autouse=True)
def empty_card(hub, servers):
    """It has room for three contexts and 1.5 GiB."""
    hub.nodes["node-1"].vacate()
    leave_free(hub.nodes["node-1"], 3 * CONTEXT + 3 * GIB // 2)
    yield
    for role, server in servers.items():
        server.close()
        server.end_kernels()
        (hub.home(role) / "done").unlink(missing_ok=True)
    assert not re.search('File ".*jupyter_gpu_guard', hub.log)


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def server_process(hub, role):
    return next(
        process
        for process in hub.process.children()
        if "jupyterhub.singleuser" in process.cmdline()
        if process.environ()["JUPYTERHUB_USER"] == hub.names[role]
    )


@contextmanager
def in_terminal(hub, role, *arguments):
    server = server_process(hub, role)
    command = [server.cmdline()[0], "-m", "jupyter_gpu_guard", *arguments]
    place = {"env": server.environ(), "user": server.uids().real, "cwd": server.cwd()}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **place) as process:
        try:
            yield process
        finally:
            process.kill()


def told(notebook, place):
    eventually(lambda: place in str(notebook.info()["wait"]))


@pytest.mark.timeout(900)  # Only for an endless loop. It notices a standstill by itself.
def test_a_day_of_work(hub, servers):
    hub.nodes["node-1"].vacate()
    leave_free(hub.nodes["node-1"], day.CARD_BYTES)

    day.Day(servers.values(), seed=1).live_through()

    for role, server in servers.items():
        parks = [e for e in server.journal() if e["action"] == "park" and e["other_user"]]
        others = {hub.names[other] for other in servers if other != role}
        assert {entry["actor"] for entry in parks} <= others
        shown = stories.everything_shown_by(server) + str(server.get("log"))
        own = {session["name"] for session in server.jupyter("GET", "sessions")}
        assert set(re.findall(r"day-\d\.ipynb", shown)) == own
    assert any(entry["other_user"] for server in servers.values() for entry in server.journal())
    assert "day-0" not in hub.service("admin", "GET", "admin").text


def test_those_who_wait_see_their_place_and_keep_it(hub, servers):
    owner, first, second = (ready(server, "A.ipynb", hold(0.01)) for server in servers.values())
    owner.run(hold(1))
    owner.start(UNTIL_DONE)
    servers["owner"].holder(state="busy", kind="kernel")
    time.sleep(BETWEEN_CELLS_SECONDS)  # Or their next cells would be part of their first jobs.

    firsts = first.start(f"{hold(1)}\n{UNTIL_DONE}")
    assert waiting(first)["summary"].endswith("You are next.")
    seconds = second.start(hold(1))
    told(second, "You are number 2 in line.")
    assert [waiter["place"] for waiter in servers["bystander"].state()["waiting"]] == [2]
    for place, (role, row) in enumerate(
        zip(("asker", "bystander"), hub.table("waiting"), strict=True), 1
    ):
        assert re.fullmatch(rf"{hub.names[role]} node-1 GPU 0 {place} .* \d+ s", row)
    assert "You are number 2 in line" in text_of(hub.service("bystander", "GET", "room").text)

    (hub.home("owner") / "done").touch()
    told(second, "You are next.")
    turn = eventually(lambda: first.info()["turn"])["message"]
    assert turn.startswith(f"Parked a notebook of {hub.names['owner']} to make room")
    (hub.home("asker") / "done").touch()
    assert (first.wait(firsts).status, second.wait(seconds).status) == ("ok", "ok")
    eventually(lambda: not hub.table("waiting"))


def test_a_pin_protects_an_idle_kernel_for_as_long_as_the_admin_allows(hub, servers):
    owner, asker = (ready(servers[role], "A.ipynb", hold(0.01)) for role in ("owner", "asker"))
    before = len(turns_taken(servers["owner"]))
    owner.change(pinned=True)
    owner.run(hold(1.2))

    cell = asker.start_when_free(1, hold(1))
    assert asker.wait(cell).status == "ok"

    assert turns_taken(servers["owner"])[before:] == [("park", "A.ipynb")]
    assert servers["owner"].get("preferences")["pin_timeout"] == PIN_SECONDS
    refusal = servers["owner"].request("PATCH", "preferences", {"take_turns": False}).json()
    assert refusal["message"] == "The Hub's admin decides this."
    owner.change(pinned=False)


def test_others_give_way_for_a_command_that_waits(hub, servers):
    ready(servers["owner"], "A.ipynb", hold(1.5))

    with in_terminal(hub, "asker", "run", "--wait", "--need=1.5G", "true") as command:
        assert command.wait(60) == 0

    assert servers["owner"].holder(kind="kernel")["state"] == "parked"


def test_commands_that_would_fit_wait_behind_an_earlier_user(hub, servers):
    working, early, late = "asker", "owner", "bystander"
    busy, first = (ready(servers[role], "A.ipynb", hold(0.01)) for role in (working, early))
    busy.run(hold(0.5))
    busy.start(UNTIL_DONE)
    servers[working].holder(state="busy", kind="kernel")
    firsts = first.start(hold(1.4))
    assert waiting(first)["summary"].endswith("You are next.")
    nbformat.write(nbformat.v4.new_notebook(), hub.home(late) / "Q.ipynb")
    servers[late].state()  # As the panel does.

    with in_terminal(hub, late, "run", "--wait", "--need=0.4G", "true") as run:
        assert any("You are number 2 in line" in line for line in run.stderr)
        with in_terminal(hub, late, "queue", "Q.ipynb", "--need=0.4G", "--output-dir=out") as queue:
            assert any("You are number 3 in line" in line for line in queue.stderr)
            eventually(lambda: len(hub.table("waiting")) == 3)
            (hub.home(working) / "done").touch()
            assert first.wait(firsts).status == "ok"
            assert (run.wait(60), queue.wait(60)) == (0, 0)


def test_nobody_stays_parked_for_want_of_the_service(hub, servers):
    owner = ready(servers["owner"], "A.ipynb", hold(1))
    asker = ready(servers["asker"], "A.ipynb", hold(1))
    servers["owner"].holder(state="parked")
    asker.run("del model; torch.cuda.empty_cache()")

    with frozen(hub.service_process()):
        assert owner.value("model.numel()") == GIB
        # And a user's own notebooks go on taking turns.
        ready(servers["owner"], "B.ipynb", hold(1))

    with frozen(hub.process):  # Keeps the Hub from restarting the service at once.
        hub.service_process().kill()
        assert owner.value("model.numel()") == GIB
    eventually(lambda: asker.wait(asker.start(hold(1))).status == "ok", interval=1)
