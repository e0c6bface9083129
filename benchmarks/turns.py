"""What taking turns costs the real PyTorch: in a turn, and when there is none to take."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from gpu.simulated.kernelspec import frameworks_python, kernelspec
from support.notebook import Notebook
from support.server import Server
from support.turns import ready, turns_taken

from jupyter_gpu_guard.units import GIB

from .rig import Rig, Row, seconds_for

ROUNDS = 10
BEGIN = """
import time, torch
def gib(n): return torch.empty(int(n * 2**28), device="cuda")
torch.empty(1, device="cuda")
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(20))).cuda()
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.empty(32, 64, device="cuda")
def step():
    began = time.perf_counter()
    optimizer.zero_grad(); model(batch).sum().backward(); optimizer.step()
    return time.perf_counter() - began"""


def measure() -> Iterator[Row]:
    with Rig() as rig:
        directory = rig.directory / "home" / "data" / "kernels" / "real"
        directory.mkdir(parents=True)
        (directory / "kernel.json").write_text(json.dumps(kernelspec(frameworks_python())))
        server, plain = rig.server("--GpuGuard.take_turns=True"), rig.server(guarded=False)
        first, second = (ready(server, name, BEGIN, kernel_name="real") for name in "AB")
        without = plain.notebook("C", kernel_name="real")
        without.run(BEGIN)
        second.close_tab()  # The server drops a client that answers no ping meanwhile.
        yield from _overhead(first, without)
        without.shut_down()
        rig.simulator.occupy(76 * GIB)
        yield from _turns(server, first, second)


def _overhead(ours: Notebook, without: Notebook) -> Iterator[Row]:
    def added(seconds: Callable[[Notebook], float], rounds: int) -> float:
        """They take turns at going first."""
        orders = [(ours, without), (without, ours)] * (rounds // 2)
        pairs = [{one: seconds(one) for one in order} for order in orders]
        return median(pair[ours] / pair[without] for pair in pairs) - 1

    step = added(lambda one: one.value("sorted(step() for _ in range(7))[3]"), 400)
    yield Row("Added to a training step", f"{step:.1%}", "1%", step <= 0.01)
    cell = added(lambda one: seconds_for(lambda: one.run("x = 1")), 2000)
    yield Row("Added to a trivial cell", f"{cell:.1%}", "5%", cell <= 0.05)

    def after_a_pause(one: Notebook) -> float:
        time.sleep(1.2)
        return 1000 * seconds_for(lambda: one.run("x = 1"))

    asking = median(after_a_pause(ours) - after_a_pause(without) for _ in range(ROUNDS))
    yield Row("Added to the first cell after a pause", f"{asking:.0f} ms")


def _turns(server: Server, holder: Notebook, needy: Notebook) -> Iterator[Row]:
    # So little is parked that the copy is counted in.
    for action, held, target in (("release", "gib(2);", 0.3), ("park", "kept = gib(0.1)", 0.5)):
        added = []
        for _ in range(ROUNDS):
            holder.run(f"kept = None; torch.cuda.empty_cache(); {held}")
            size = needy.value("torch.cuda.mem_get_info()[0] / 2**30") + 0.05
            time.sleep(2)
            before = len(turns_taken(server))
            added.append(seconds_for(partial(needy.run, f"gib({size});")))
            assert turns_taken(server)[before:] == [(action, "A")]
            needy.run("torch.cuda.empty_cache()")
        result = f"{median(added):.2f} s (worst {max(added):.2f} s)"
        yield Row(
            f"Added by a turn that takes a {action}", result, f"{target} s", median(added) <= target
        )
