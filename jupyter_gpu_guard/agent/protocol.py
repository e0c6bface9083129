"""What the guard and the agent say to each other.

The guard sends a ``REQUEST`` with an ``op`` on the control channel, and gets a ``REPLY``. The
agent broadcasts an ``EVENT``. One with an ``id`` is a question, to which the guard sends an
``ANSWER`` with that id on the shell channel.

Replies and answers have a ``status``: ``ok``, ``refused`` with a ``reason``, or ``error``.

An agent can outlive the release that installed it, so its install and its ``status`` give its
``VERSION``. Any agent can be asked to ``release`` and to ``open_gate``, and only one of the guard's
own version is asked more.
"""

from __future__ import annotations

import hashlib
from typing import Any, Dict, Sequence

VERSION = 5

REQUEST = "gpu_guard_request"
REPLY = "gpu_guard_reply"
EVENT = "gpu_guard_event"
ANSWER = "gpu_guard_answer"
#: The server and the page must not take these for the user's activity.
MESSAGE_TYPES = (REQUEST, REPLY, EVENT, ANSWER)

Content = Dict[str, Any]

#: A cell that allocates and frees less than this is not recorded.
LEAST_CHANGE_BYTES = 2**20
MOST_SOURCE_CHARACTERS = 500

_MOST_NAMED = 5


def hash_of_code(code: str) -> str:
    """Return the key under which what is known of a cell's code is kept."""
    return hashlib.sha256(code.encode(errors="replace")).hexdigest()[:16]


def background_work_note(work: Sequence[str]) -> str:
    """Return the sentence that names a kernel's background work, for either side's refusals."""
    named, rest = ", ".join(work[:_MOST_NAMED]), len(work) - _MOST_NAMED
    more = f" and {rest} more" if rest > 0 else ""
    return f"It has {named}{more}, which could use its tensors while they are parked."


class RefusedError(Exception):
    """A request that changed nothing, with a reason for scripts and a sentence for people."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
