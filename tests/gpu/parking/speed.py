"""A park and a resume, timed beside one plain copy of the same bytes."""

import statistics
import time
from dataclasses import dataclass

import psutil

_PLAIN = """
import time
def timed(work):
    began = time.perf_counter(); result = work(); torch.cuda.synchronize()
    return time.perf_counter() - began, result
def plain(size, pinned):
    whole = source.repeat(size // len(source)).cuda()
    if pinned:
        host = torch.empty(len(whole), dtype=torch.uint8, pin_memory=True)
        return timed(lambda: host.copy_(whole))[0], timed(lambda: whole.copy_(host))[0]
    out, host = timed(whole.cpu)
    del whole; torch.cuda.empty_cache()
    return out, timed(host.cuda)[0]"""


@dataclass
class Speed:
    """Seconds, and host RAM as a share of what is parked."""

    park: float
    resume: float
    plain_out: float
    plain_back: float
    peak_ram: float
    ram_kept: float


def measure(kernel, count, size, *, pinned=False, rounds=3):
    """The data is random, because bytes that repeat cost the simulator no copy and no RAM."""
    kernel.run(f"""import torch\n{_PLAIN}
tensors = None; torch.cuda.empty_cache()
source = torch.randint(256, [{size // count}], dtype=torch.uint8)
tensors = [source.cuda() for _ in range({count})]""")
    rows = [_round(kernel, size, pinned) for _ in range(rounds)]
    return Speed(*map(statistics.median, zip(*rows, strict=True)))


def _round(kernel, size, pinned):
    plain = kernel.get(f"plain({size}, {pinned})")
    kernel.ask("release")
    process = psutil.Process(kernel.pid)
    before, began = process.memory_info().rss, time.perf_counter()
    kernel.park()
    parked, peak = time.perf_counter(), process.memory_info().rss
    kernel.resume()
    resumed, after = time.perf_counter(), process.memory_info().rss
    # The simulator's GPU memory is the process's RAM too, and was given back as it was parked.
    on_gpu = size if kernel.simulator else 0
    ram = (peak - before + on_gpu) / size, (after - before) / size
    return parked - began, resumed - parked, *plain, *ram
