"""What the guard and the agent say to each other.

The guard sends a ``REQUEST`` with an ``op`` on the control channel, and gets a ``REPLY``. The
agent broadcasts an ``EVENT``. One with an ``id`` is a question, to which the guard sends an
``ANSWER`` with that id on the shell channel.

Replies and answers have a ``status``: ``ok``, ``refused`` with a ``reason``, or ``error``. Each
message has the sender's ``version`` in its metadata, where version 1 has none. Versions only add
operations and fields, so an agent serves every version up to its own.
"""

from __future__ import annotations

from typing import Any, Dict

VERSION = 5

REQUEST = "gpu_guard_request"
REPLY = "gpu_guard_reply"
EVENT = "gpu_guard_event"
ANSWER = "gpu_guard_answer"

Content = Dict[str, Any]


def version_of(message: dict[str, Any]) -> int:
    return int(message["metadata"].get("version", 1))


class RefusedError(Exception):
    """A request that changed nothing, with a reason for scripts and a sentence for people."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
