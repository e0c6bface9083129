"""What counts as work: not the agent's, and not a loop that only polls."""

from datetime import datetime, timezone
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
from support.waiting import eventually

from jupyter_gpu_guard.attribution import activity
from jupyter_gpu_guard.attribution.activity import ActivityMeter, KernelActivity
from jupyter_gpu_guard.attribution.owners import Root
from jupyter_gpu_guard.attribution.snapshot import Snapshot
from jupyter_gpu_guard.attribution.survey import KernelFacts, Survey
from jupyter_gpu_guard.model import Gpu, Holder, State, Usage
from jupyter_gpu_guard.scheduler.core.messages import Status
from jupyter_gpu_guard.scheduler.reports import report_of
from jupyter_gpu_guard.units import GIB

COMPUTE = "any(map((time.process_time() + 0.3).__lt__, iter(time.process_time, None)))"
ENDED = datetime(2026, 1, 1, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    ("before", "now", "state"),
    [
        (KernelActivity(), KernelActivity(agent_is_working=True), "idle"),
        (KernelActivity(), KernelActivity(use_count=1), "idle"),
        (KernelActivity(), KernelActivity(), "busy"),
        (KernelActivity(), KernelActivity(running=True, agent_is_working=True), "busy"),
        (KernelActivity(), KernelActivity(last_ended=ENDED, use_count=1), "busy"),
        (
            KernelActivity(last_ended=ENDED),
            KernelActivity(last_ended=ENDED, agent_is_working=True),
            "busy",
        ),
    ],
    ids=["agent", "agent done", "thread", "cell", "cell done", "agent after an unjudged cell"],
)
def test_only_the_agents_work_is_not_counted(simulator, puppet, monkeypatch, before, now, state):
    for name, value in simulator.environment().items():
        monkeypatch.setenv(name, value)
    kernel = puppet(simulator).hold(GIB)
    roots = [Root("k", "kernel", "A.ipynb", kernel.pid, kernel.started_at)]

    with Survey() as survey:

        def states(facts):
            return [holder.state for holder in survey.take(roots, {"k": facts}).state.holders]

        eventually(lambda: states(KernelFacts(KernelActivity(), KernelActivity)) == ["idle"])
        assert states(KernelFacts(before, lambda: kernel(COMPUTE) and now)) == [state]


class Sampled:
    """A meter on a fake clock, for a process whose CPU time is given."""

    def __init__(self, monkeypatch):
        self.now = self.cpu_seconds = 1000.0
        monkeypatch.setattr(activity, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(activity, "_cpu_seconds", lambda _: {"process": self.cpu_seconds})
        self.meter = ActivityMeter()

    def after(self, seconds, shares, *, on_gpu=False, serves=False, **facts):
        """Its state, and whether it only ticks, after using those shares of a core by turns."""
        for share in islice(cycle(shares), 2 * seconds):
            self.now, self.cpu_seconds = self.now + 0.5, self.cpu_seconds + share / 2
            self.meter.sample((), KernelActivity(**facts), on_gpu, serves=serves)
        return self.meter.state, self.meter.only_ticks


@pytest.mark.parametrize("shares", [[0.08], [0.2], [0.5, 0, 0, 0]])
def test_light_ticking_stays_busy_but_is_told_from_work(monkeypatch, shares):
    kernel = Sampled(monkeypatch)
    assert kernel.after(20, shares) == ("busy", False)
    assert kernel.after(20, shares) == ("busy", True)

    for work in ({"on_gpu": True}, {"running": True}, {"last_ended": ENDED, "use_count": 1}):
        assert not kernel.after(1, shares, **work)[1]
        assert kernel.after(40, shares) == ("busy", True)
    assert kernel.after(100, [0.4]) == ("busy", False)


def test_a_kernel_that_serves_is_busy_only_with_more_than_polling(monkeypatch):
    kernel = Sampled(monkeypatch)
    assert kernel.after(5, [0.08], serves=True) == ("idle", False)
    assert kernel.after(1, [0.9], serves=True) == ("busy", False)
    assert kernel.after(5, [0.08], serves=True) == ("idle", False)
    assert kernel.after(1, [0.08], serves=True, on_gpu=True) == ("busy", False)


def test_the_scheduler_neither_waits_for_nor_evicts_a_holder_that_only_ticks():
    gpu = Gpu("GPU-a", 0, "card", total_bytes=4 * GIB, used_bytes=4 * GIB, free_bytes=0)
    usage = (Usage("GPU-a", 2 * GIB),)
    holders = [Holder(name, "process", name, usage=usage, state="busy") for name in "AB"]
    snapshot = Snapshot(State("ok", gpus=(gpu,), holders=holders), ENDED, ticking={"A"})

    ticking, working = report_of(snapshot, Status(wanted=("GPU-a",))).readings[0].holdings

    assert (ticking.state, ticking.options, working.state) == ("idle", (), "busy")
    assert "keeps running in the background" in ticking.why_kept
