"""The main job through the API."""

import subprocess

from machines.story import sizes, state_with
from support.cells import CONTEXT, hold, take
from support.turns import ready, turns_taken
from support.vs_code import VsCode
from support.waiting import eventually
from windows.story import opened

from jupyter_gpu_guard.units import GIB, MIB

#: A native thread that starts at no code, which ends the process as a library's fault does.
CRASH = "import ctypes, time; ctypes.windll.kernel32.CreateThread(None, 0, 8, None, 0, None)"


def finding_under_the_cell(notebook, holder):
    def finding():
        findings = [each["finding"] for each in notebook.info()["explanations"]]
        assert [each["holders"] for each in findings] == [[holder["id"]]]
        return findings[0]

    return eventually(finding)


def held(notebook):
    return eventually(lambda: (wait := notebook.info()["wait"]) and wait["cell_waits"] and wait)


def test_a_forgotten_notebook_is_named_and_its_first_remedy_lets_the_next_one_run(server):
    forgotten = opened(server, "old/forgotten.ipynb", hold(1, cache=9))
    state = state_with(server, lambda state: sizes(state) == {"forgotten.ipynb": 10 * GIB})
    assert state["holders"][0]["usage"][0]["basis"] == "lower_bound"
    assert state["holders"][0]["jobs"] == []  # Its launcher is not taken for the kernel.
    holder = server.holder("forgotten.ipynb", state="idle")

    notebook = opened(server, "next.ipynb")
    warning = eventually(lambda: notebook.info()["warning"])
    assert "724 MiB free. forgotten.ipynb holds at least 10 of 11 GiB" in warning["summary"]
    assert "out of memory" in notebook.run(take("batch", 4), fails=True).error
    finding = finding_under_the_cell(notebook, holder)
    assert finding["summary"].startswith("The GPU is full. forgotten.ipynb holds at least 10 of")

    remedy = finding["remedies"][0]
    assert remedy["label"] == "Release forgotten.ipynb"
    assert server.do(remedy["holder"], remedy["kind"])["freed_bytes"] == 9 * GIB
    notebook.run(take("batch", 4))
    assert forgotten.value("model.item()") == 1


def test_a_parked_notebook_comes_back_for_its_next_cell_and_can_be_restarted(server):
    notebook = opened(server, "train.ipynb", f"{hold(0.25)}; model.fill_(7)")
    holder = server.holder("train.ipynb", lambda holder: "park" in holder["actions"])

    assert server.act(holder, "park", method="driver").status_code == 409
    assert server.do(holder, "park")["freed_bytes"] == 256 * MIB
    assert server.simulator.used_bytes() == CONTEXT
    assert notebook.run("# without GPU\nprint(model.device)").stdout == "cpu\n"
    assert notebook.value("(str(model.device), model.item())") == ("cuda:0", 7)

    outcome = server.do(server.holder("train.ipynb", state="idle"), "restart")
    assert outcome["freed_bytes"] == 256 * MIB + CONTEXT
    notebook.close_tab()
    assert not notebook.value("'model' in globals()")


def test_an_idle_notebook_gives_way_before_the_next_one_s_cell(server):
    assert server.request("PATCH", "preferences", {"take_turns": True}).ok
    ready(server, "first.ipynb", hold(0.25, cache=10))
    server.holder("first.ipynb", state="idle", where=lambda holder: holder["bytes"])

    ready(server, "second.ipynb", take("batch", 4))

    assert turns_taken(server) == [("release", "first.ipynb")]


def test_an_editor_s_kernel_is_named_and_released(server, cli):
    with VsCode(cli.directory / "notes.ipynb", cli.env) as kernel:
        kernel.run(hold(1, cache=9))
        holder = server.holder("VS Code kernel", state="idle")
        state_with(server, lambda state: state["gpus"][0]["suspects"] == [holder["id"]])

        outcome = server.do(holder, "release")

        assert outcome["message"] == "Released notes.ipynb (VS Code kernel). That freed 9 GiB."
        assert kernel.value("model.item()") == 1


def test_a_cell_waits_for_a_script_that_has_no_figure_until_that_is_ended(server, cli):
    script = cli.hold(9, "train.py")
    with subprocess.Popen(["cmd.exe"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as window:
        server.simulator.occupy(GIB, pid=window.pid)
        notebook = opened(server, "next.ipynb", take("few", 0.01))
        holder = server.holder("python.exe train.py", state="idle")
        state = state_with(server, lambda state: state["gpus"][0]["suspects"] == [holder["id"]])
        assert holder["bytes"] is None
        assert server.holder("cmd.exe")["kind"] == "desktop"
        assert "probably in python.exe train.py" in state["gpus"][0]["note"]

        notebook.run(take("batch", 4), fails=True)
        finding = finding_under_the_cell(notebook, holder)
        assert "train.py probably holds most of the unattributed 10.6 GiB" in finding["summary"]
        assert [remedy["label"] for remedy in finding["remedies"]] == ["End python.exe train.py"]

        interrupted = notebook.start_when_free(5, "ran = True")
        held(notebook)
        notebook.interrupt()
        assert notebook.wait(interrupted).status == "error"
        eventually(lambda: not notebook.info()["wait"] and not notebook.value("'ran' in dir()"))

        cell = notebook.start_when_free(5, take("batch", 4))
        assert "train.py probably has the memory and is idle" in held(notebook)["summary"]
        assert server.do(holder, "end")["message"].startswith("Ended python.exe train.py.")
        assert notebook.wait(cell).status == "ok"
        script.wait()


def test_a_crash_on_a_full_gpu_names_the_likely_holder(server, cli):
    cli.hold(10, "train.py")
    notebook = opened(server, "next.ipynb", take("few", 0.01))
    holder = server.holder("python.exe train.py", state="idle")
    server.holder("next.ipynb", state="idle", where=lambda holder: holder["bytes"])

    notebook.start(f"{CRASH}; time.sleep(60)")

    finding = eventually(lambda: notebook.info()["diagnosis"])
    assert (finding["cause"], finding["holders"]) == ("contention", [holder["id"]])
    assert "the likely cause. python.exe train.py probably holds most" in finding["summary"]
    assert "The process crashed with an access violation (0xc0000005)." in finding["evidence"]
    assert [remedy["kind"] for remedy in finding["remedies"]] == ["end"]
