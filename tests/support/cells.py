"""Cells and child programs for the stand-in frameworks."""

import sys

from jupyter_gpu_guard.units import GIB, MIB

CONTEXT = 300 * MIB

#: Like Qt's and Tk's, this loop returns only for a message on the shell channel.
GUI_LOOP = """
from ipykernel import eventloops
def loop(kernel):
    stream = getattr(eventloops, "get_shell_stream", lambda kernel: kernel.shell_stream)(kernel)
    print("in the loop", flush=True)
    while not stream.socket.poll(10): pass
    stream.flush(limit=1)
get_ipython().kernel.eventloop = loop"""


def take(name, gib, device="cuda"):
    size = int(gib * GIB)
    return f"import torch; {name} = torch.ones({size}, dtype=torch.uint8, device={device!r})"


def hold(live, cache=0):
    """``model`` keeps ``live`` GiB, and the allocator keeps ``cache`` GiB more."""
    return take("model", live) + (f"\n{take('scratch', cache)}; del scratch" if cache else "")


def fail_in_training(model_is_kept=False):
    """A function runs out of memory, and its traceback has a model of 1 GiB and a batch of 2."""
    return f"""
def train():
    import torch
    {"global model" * model_is_kept}
    model, wrapper = torch.nn.Module(), torch.nn.Module()
    {take("model.weight", 1)}
    wrapper.inner = model
    {take("batch", 2)}
    {take("activations", 99)}
train()"""


def holding_script(directory, gib, name="job.py", then="time.sleep(600)"):
    """The command line of a program that takes that much."""
    path = directory / name
    path.write_text(f"import time\n{take('held', gib)}\nprint('ready', flush=True)\n{then}\n")
    return [sys.executable, str(path)]
