"""Actions for the command line, on holders that have no server behind them."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from ..attribution.snapshot import Snapshot
from ..attribution.survey import Survey
from ..model import Action, Cost, GoneError, JournalEntry, Outcome, RefusedError
from . import outside
from .journal import Journal
from .request import ActionContext, ActionRequest, approve, check

_ESTIMATORS = {"end": outside.cost_of_end, "release": outside.cost_of_release}


def act(
    survey: Survey,
    holder_id: str,
    action: Action,
    record: Callable[[JournalEntry], None],
    **body: Any,
) -> Outcome:
    """End or release a holder from this process, with a server's checks, and record that."""
    journal = Journal(logging.getLogger(__name__), lambda *_: None)
    journal.recorded.connect(record)

    async def perform(context: ActionContext) -> Outcome:
        holder, request = context.holder, context.request
        await approve(context, action, _ESTIMATORS.get(action))
        try:
            outcome = await (outside.end if action == "end" else outside.release)(context)
        except (RefusedError, GoneError) as error:
            journal.record(action, "failed", holder, request, Outcome(None, str(error)))
            raise
        journal.record(action, "done", holder, request, outcome)
        return outcome

    return asyncio.run(perform(_context(survey, holder_id, action, body)))


def dry_run(survey: Survey, holder_id: str, action: Action, **body: Any) -> Cost:
    """Return what an end or a release would cost. It changes nothing."""
    context = _context(survey, holder_id, action, body)
    return asyncio.run(_ESTIMATORS[action](context, True))


def _context(survey: Survey, holder_id: str, action: Action, body: dict[str, Any]) -> ActionContext:
    async def read() -> Snapshot:
        return survey.take()

    request, before = ActionRequest(**body), survey.take(scrutinize=[holder_id])
    return ActionContext(check(before.state, holder_id, action, request), request, before, read)
