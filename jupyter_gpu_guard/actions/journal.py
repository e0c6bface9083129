"""Who did what to which holder, why, and how much it freed."""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, Literal

from ..model import Holder, Outcome
from .request import ActionRequest

Result = Literal["done", "failed", "notice", "dry_run"]


class Journal:
    """Each entry is also a log line and an event."""

    def __init__(self, log: logging.Logger, emit: Callable[[str, dict[str, Any]], None]) -> None:
        self.entries: deque[dict[str, Any]] = deque(maxlen=200)
        self._log = log
        self._emit = emit

    def record(
        self, action: str, result: Result, holder: Holder, request: ActionRequest, outcome: Outcome
    ) -> None:
        entry = {
            "id": uuid.uuid4().hex,
            "at": datetime.now(timezone.utc).isoformat(),
            "action": action,
            "result": result,
            "holder": holder.id,
            "label": holder.label,
            "kernel_id": holder.kernel_id,
            "paths": list(holder.kernel.paths) if holder.kernel else [],
            "actor": request.actor,
            "why": request.why,
            "other_user": request.other_user,
            "freed_bytes": outcome.freed_bytes,
            "message": outcome.message,
        }
        self.entries.append(entry)
        # Quoted, so that no name can forge a line or send escapes to a terminal.
        self._log.info(
            "GPU Guard: %(action)s %(result)s: holder=%(label)r actor=%(actor)r why=%(why)s "
            "freed_bytes=%(freed_bytes)s %(message)r",
            entry,
        )
        self._emit("action", entry)
