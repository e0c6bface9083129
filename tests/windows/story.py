"""What the tests on Windows share."""

import re

#: A path, a variable or a command that only Unix has.
UNIX = re.compile(r"[/\\]dev|shm|LD_LIBRARY_PATH|\.so\b|\b(export|unset|sudo|ps|dmesg) ")


def opened(server, path, code="import torch"):
    """A notebook that has run that code."""
    notebook = server.notebook(path)
    notebook.run(code)
    return notebook
