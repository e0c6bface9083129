"""A seeded day of work among five notebooks that each fit the card, and do not fit together."""

import itertools
import random
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from jupyter_gpu_guard.kernels.cells import BETWEEN_CELLS_SECONDS
from jupyter_gpu_guard.units import GIB

from .cells import CONTEXT
from .turns import ready
from .waiting import eventually

NOTEBOOKS, CELLS_EACH = 5, 40
#: A day takes as long as the machine needs. It fails if no cell at all ends for this long.
STANDSTILL_SECONDS = 90
CARD_BYTES = NOTEBOOKS * CONTEXT + 3 * GIB

SET_UP = """import time, torch
def piece(mib):
    time.sleep(0.01)
    return torch.ones(mib * 2**20, dtype=torch.uint8, device="cuda")"""
LOAD = """layers = []
for number in range({layers}):
    layers.append(piece(100).fill_({first_weight} + number))"""
TRAIN = """def step():
    activations = [piece(120) for _ in range(3)]
for _ in range(3):
    step()
for number in range(len(layers)):
    layers[number].fill_(layers[number].item() + 1)"""
EVALUATE = """def evaluate():
    batches = [piece(200) for _ in range({batches})]
    return [layer.item() for layer in layers]
evaluate()"""
PLOT = "time.sleep(0.02)"


class Day:
    """Notebooks are dealt out to the servers, and each is worked on by a thread of its own."""

    def __init__(self, servers, seed):
        self.starting = threading.Lock()
        #: The people whose jobs are under way, oldest first.
        self.working = []
        self.people = [
            Person(self, server, number, random.Random(f"{seed} {number}"))
            for number, server in zip(range(NOTEBOOKS), itertools.cycle(servers))
        ]

    def live_through(self):
        """A deadlock is allowed only until every cell has once run to its end."""
        pool = ThreadPoolExecutor(NOTEBOOKS)
        try:
            for part in (Person.open_notebook, Person.first_run, Person.work_on):
                self._follow([pool.submit(part, person) for person in self.people])
        finally:
            pool.shutdown(wait=False)  # A cell that hangs ends only with its kernel.

    def _follow(self, running):
        while running:
            before = self._cells_ended()
            done, running = wait(running, STANDSTILL_SECONDS, FIRST_EXCEPTION)
            for part in done:
                part.result()
            assert done or self._cells_ended() > before, self._waits()

    def _cells_ended(self):
        return sum(len(person.ran) for person in self.people)

    def _waits(self):
        return "\n".join(f"{one.name}: {one.notebook.info()['wait']}" for one in self.working)


class Person:
    def __init__(self, day, server, number, chance):
        self.day, self.server, self.chance = day, server, chance
        self.name, layers = f"day-{number}.ipynb", chance.randint(5, 9)
        self.first_weights = [100 * number + layer for layer in range(layers)]
        self.code = {
            "set up": SET_UP,
            "load": LOAD.format(layers=layers, first_weight=100 * number),
            "train": TRAIN,
            "evaluate": EVALUATE.format(batches=(18 - layers) // 2),
            "plot": PLOT,
        }
        #: What the kernels should have: the names of the cells that began, and the model.
        self.ran, self.weights = [], None

    def open_notebook(self):
        self.notebook = ready(self.server, self.name, "pass")

    def first_run(self):
        while failed := self.run_all():
            assert failed.error.startswith("OutOfMemoryError"), failed.error
            assert self.had_older_job, f"{self.name} was the oldest, and got {failed.error}"
            eventually(self._says_deadlock)

    def work_on(self):
        while len(self.ran) < CELLS_EACH:
            choice = self.chance.random()
            if choice < 0.25:
                self.notebook.restart()
            if choice < 0.5:
                failed = self.run_all()
            else:
                failed = self.run(self.chance.choices(["train", "evaluate", "plot"], k=10))
            assert not failed, f"{self.name} failed though all peaks were known: {failed.error}"
        assert self.notebook.value(f"open('{self.name}.ran').read().splitlines()") == self.ran

    def run_all(self):
        return self.run(["set up", "load", *["train", "plot", "evaluate", "plot"] * 2])

    def run(self, names):
        """Queue these cells at once as a new job, and return the one that fails, if any."""
        time.sleep(BETWEEN_CELLS_SECONDS + self.chance.uniform(0.1, 2))
        self.notebook.connect()
        with self.day.starting:
            cells = [self.notebook.start(self._source(name)) for name in names]
            self.notebook.wait(cells[0], until=lambda cell: cell.messages)
            self.had_older_job = bool(self.day.working)
            self.day.working.append(self)
        for name, cell in zip(names, cells, strict=True):
            self.notebook.wait(cell)
            self._check(name, cell)
        self.day.working.remove(self)
        return next((cell for cell in cells if cell.status == "error"), None)

    def _source(self, name):
        note = f"with open('{self.name}.ran', 'a') as log: print({name!r}, file=log)"
        return f"{note}\n{self.code[name]}"

    def _check(self, name, cell):
        if cell.status != "aborted":
            self.ran.append(name)
        if cell.status != "ok":
            return
        assert not cell.stderr
        if name == "load":
            self.weights = self.first_weights
        elif name == "train":
            self.weights = [weight + 1 for weight in self.weights]
        elif name == "evaluate":
            assert cell.result == str(self.weights)

    def _says_deadlock(self):
        finding = self.notebook.info()["diagnosis"]
        assert finding
        assert "to let the older one finish" in finding["summary"], finding
        return True
