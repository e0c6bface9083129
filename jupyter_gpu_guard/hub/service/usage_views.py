"""The history as the admin's charts show it, and as a spreadsheet opens it. These block."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from .usage import Usage, Use

MAX_CHARTED_USERS = 10

_SUMS = "sum(gib_hours), sum(idle_gib_hours)"
# All else a spreadsheet may take for a formula, a number, a date or a truth value.
_PLAIN_NAME = re.compile(
    r"(?!(true|false)$)"
    r"(?!(jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)(r?uary|ch|il|e|y|ust|ember|ober)?"
    r"[-/. ]?\d+$)[^\W\d]",
    re.I,
)


@dataclass(frozen=True)
class Series:
    name: str
    total: Use
    #: ``None`` for a day without reports.
    days: dict[str, Use | None]

    @property
    def peak(self) -> float:
        return max((use.gib_hours for use in self.days.values() if use), default=0)


@dataclass(frozen=True)
class Charts:
    everyone: Series
    users: list[Series]
    user_count: int


def take_charts(usage: Usage, day_count: int, matches: Callable[[str], bool]) -> Charts:
    """Of the users who match, those who held most."""
    dates = [(usage.today - timedelta(days=ago)).isoformat() for ago in range(day_count)][::-1]
    in_range = "FROM usage WHERE date >= ?"

    def series(name: str, by_date: dict[str, Use]) -> Series:
        total = Use(*map(sum, zip(*by_date.values(), strict=True)))
        return Series(name, total, {day: by_date.get(day) for day in dates})

    by_day = usage.query(
        f"SELECT date, {_SUMS}, max(reported_hours) {in_range} GROUP BY date", dates[0]
    )
    ranked = usage.query(
        f"SELECT user, sum(gib_hours) AS held {in_range} GROUP BY user HAVING held > 0 "
        "ORDER BY held DESC, user",
        dates[0],
    )
    names = [name for name, _ in ranked if matches(name)]
    charted: dict[str, dict[str, Use]] = {name: {} for name in names[:MAX_CHARTED_USERS]}
    places = ", ".join("?" * len(charted))
    for day, name, *use in usage.query(
        f"SELECT * {in_range} AND user IN ({places})", dates[0], *charted
    ):
        charted[name][day] = Use(*use)
    return Charts(
        series("Everyone", {day: Use(*use) for day, *use in by_day}),
        [series(name, by_date) for name, by_date in charted.items()],
        len(names),
    )


def as_csv(usage: Usage) -> str:
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(["date", "user", *Use._fields])
    table.writerows(
        (day, name if _PLAIN_NAME.match(name) else f"'{name}", *(f"{n:.6f}" for n in use))
        for day, name, *use in usage.query("SELECT * FROM usage ORDER BY date, user")
    )
    return text.getvalue()
