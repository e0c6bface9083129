"""Notebooks that take turns."""

from jupyter_gpu_guard.units import GIB

from .waiting import eventually

UNTIL_DONE = "import os, time\nwhile not os.path.exists('done'): time.sleep(0.02)"


def turns_taken(server):
    # A cell goes on as soon as there is room, which is before the action has been recorded.
    eventually(lambda: not any(holder["under_way"] for holder in server.holders()))
    done = (e for e in server.journal() if e["why"] == "turn" and e["result"] == "done")
    return [(entry["action"], entry["label"]) for entry in done]


def ready(server, path, code="import torch", **options):
    """A notebook that has run that, once its agent is in."""
    notebook = server.notebook(path, **options)
    eventually(lambda: notebook.value("'_gpu_guard_agent.turns' in __import__('sys').modules"))
    notebook.run(code)
    return notebook


def waiting(notebook):
    """Its wait, once that is for a person or a busy holder."""
    return eventually(lambda: (info := notebook.info())["waiting"] and info["wait"])


def leave_free(simulator, size):
    """Make the 11 GiB card small, since automatic parks may take only half of the host's RAM."""
    simulator.occupy(11 * GIB - size)
