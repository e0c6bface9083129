"""Actions for the command line, on holders that have no server behind them."""

from __future__ import annotations

import asyncio
from typing import Any

from ..attribution.survey import Snapshot, Survey
from ..model import Action, Outcome
from . import outside
from .request import ActionRequest, Job, check


def act(survey: Survey, holder_id: str, action: Action, **body: Any) -> Outcome:
    async def read() -> Snapshot:
        return survey.take()

    request, before = ActionRequest(**body), survey.take(scrutinize=[holder_id])
    holder = check(before.state, holder_id, action, request)
    perform = outside.end if action == "end" else outside.release
    return asyncio.run(perform(Job(holder, request, before, read)))
