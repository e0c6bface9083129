"""Whatever happens in whatever order, no kernel is lost or left locked, and no cell runs twice."""

from concurrent.futures import ThreadPoolExecutor

from filelock import FileLock
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from support.cells import hold
from support.waiting import eventually

from jupyter_gpu_guard.units import GIB

notebooks = st.sampled_from([0, 1])


class Subject:
    """A notebook of 4 GiB, and the cells that were sent to it since its last start."""

    def __init__(self, server, path):
        self.server, self.notebook = server, server.notebook(path)
        self.fill()

    def fill(self):
        self.notebook.run(f"{hold(4)}\nmodel.fill_(7); runs = []")
        self.holder = self.server.holder(id=self.notebook.info()["holder_id"], state="idle")
        self.cells = []
        self.interrupted = False

    def verify(self):
        finished = [self.notebook.wait(cell).status == "ok" for cell in self.cells]
        runs = self.notebook.value("runs")
        assert runs == sorted(set(runs))
        assert {number for number, ok in enumerate(finished) if ok} <= set(runs)
        assert self.interrupted or all(finished)
        assert self.notebook.value("model[0:1].item()") == 7


def test_interleavings(server):
    simulator, pool = server.simulator, ThreadPoolExecutor()
    restores = simulator.step_calls("restore")
    subjects = [Subject(server, "A.ipynb"), Subject(server, "B.ipynb")]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.calls = []

        def settle(self):
            while self.calls:
                assert self.calls.pop().result().status_code in (200, 409)

        @initialize(which=notebooks)
        def begin_with_one_parked(self, which):
            idle = server.holder(id=subjects[which].holder["id"], state="idle")
            eventually(lambda: server.act(idle, "park").ok)

        @rule(which=notebooks)
        def run_cell(self, which):
            subject = subjects[which]
            code = f"model.fill_(7); runs.append({len(subject.cells)})"
            subject.cells.append(subject.notebook.start(code))

        @rule(
            which=notebooks, action=st.sampled_from(["park", "park", "resume"]), wait=st.booleans()
        )
        def act(self, which, action, wait):
            self.calls.append(pool.submit(server.act, subjects[which].holder, action))
            if wait:
                self.settle()

        @rule(which=notebooks)
        def interrupt(self, which):
            subjects[which].interrupted = True
            subjects[which].notebook.interrupt()

        @rule(which=notebooks)
        def restart(self, which):
            self.vacate()
            self.settle()
            subjects[which].notebook.restart()
            subjects[which].fill()

        @rule()
        def take_what_is_free(self):
            # An outside allocation during a restore is the one race that cannot be won.
            with FileLock(next((server.home / "runtime").glob("gpu-guard-*")) / "restore.lock"):
                simulator.occupy(max(10 * GIB - simulator.used_bytes(), 0))

        @rule()
        def vacate(self):
            simulator.vacate()

        @invariant()
        def nobody_is_lost(self):
            for subject in subjects:
                assert simulator.process_state(subject.holder["pids"][0]) not in ("lost", None)

        def teardown(self):
            self.vacate()
            self.settle()
            for subject in subjects:
                subject.verify()
                pid = subject.holder["pids"][0]
                eventually(lambda pid=pid: simulator.process_state(pid) == "running")

    with pool:
        quick = settings(max_examples=5, stateful_step_count=15, phases=[Phase.generate])
        run_state_machine_as_test(Machine, settings=quick)
    assert simulator.step_calls("restore") - restores >= 5
