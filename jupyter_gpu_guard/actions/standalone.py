"""Actions for the command line, on holders that have no server behind them."""

from __future__ import annotations

import asyncio
from typing import Any

from ..attribution.survey import Snapshot, Survey
from ..model import Action, Cost, Outcome
from . import outside
from .request import ActionRequest, Order, approve, check

_APPRAISERS = {"end": outside.cost_of_end, "release": outside.cost_of_release}


def act(survey: Survey, holder_id: str, action: Action, **body: Any) -> Outcome:
    async def perform(order: Order) -> Outcome:
        await approve(order, action, _APPRAISERS.get(action))
        return await (outside.end if action == "end" else outside.release)(order)

    return asyncio.run(perform(_order(survey, holder_id, action, body)))


def appraise(survey: Survey, holder_id: str, action: Action, **body: Any) -> Cost:
    order = _order(survey, holder_id, action, body)
    return asyncio.run(_APPRAISERS[action](order, True))


def _order(survey: Survey, holder_id: str, action: Action, body: dict[str, Any]) -> Order:
    async def read() -> Snapshot:
        return survey.take()

    request, before = ActionRequest(**body), survey.take(scrutinize=[holder_id])
    return Order(check(before.state, holder_id, action, request), request, before, read)
