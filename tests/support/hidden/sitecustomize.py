"""Spares the tests' processes work that no test looks at."""

import atexit
import gc
import sys

gc.set_threshold(300_000)  # Collections are a tenth of each start.
atexit.register(gc.freeze)  # Or an exit would walk the whole heap several times.

# A server imports these only to look for kernelspecs, and does without them where they are missing.
_command = " ".join(getattr(sys, "orig_argv", ())[:3])
if any(name in _command for name in ("jupyter_server", "jupyter-lab", "jupyterhub.singleuser")):
    sys.modules.update(IPython=None, ipykernel=None)
