"""Usage as the status page shows it: a row for each name, and a column for each day."""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Self

from warmslot.usage.totals import COUNTS, FORGOTTEN, Usage

DAYS = 7
NAMES = 20


@dataclass
class UsageRow:
    name: str = ""

    days: defaultdict[str, list[Counter[str]]] = field(default_factory=lambda: defaultdict(list))
    """The counts of each model. Only the rows that are shown need summing in full."""

    @property
    def can_be_forgotten(self) -> bool:
        return self.name not in ("", FORGOTTEN)

    def counts(self, *days: str) -> dict[str, int]:
        parts = [part for day in days for part in self.days.get(day, ())]
        return {count: sum(part[count] for part in parts) for count in COUNTS}

    def work(self) -> int:
        return sum(part["evaluated_tokens"] + part["generated_tokens"] for day in self.days.values() for part in day)


@dataclass(frozen=True)
class UsageTable:
    days: list[str]
    rows: list[UsageRow]

    names: int
    """How many there are, of which `rows` has those with the most work."""

    total: UsageRow

    @classmethod
    def of(cls, usage: Usage, sought: str = "", last_day: str = "") -> Self:
        """The last days with any use, newest first. A `sought` name is found on any day, so it can be forgotten."""
        days = heapq.nlargest(DAYS, (day for day in usage.days if day <= (last_day or day)))
        names = usage.names if sought else {name for day in days for name in usage.days[day]}
        sought = sought.strip().casefold()
        rows = {name: UsageRow(name) for name in sorted(names) if sought in name.casefold()}
        total = UsageRow()
        for day in days:
            for name in rows.keys() & usage.days[day].keys():
                rows[name].days[day] += usage.days[day][name].values()
                total.days[day] += usage.days[day][name].values()
        # The name that was typed in full is shown, however many busier ones contain it.
        shown = heapq.nlargest(NAMES, rows.values(), key=lambda row: (row.name.casefold() == sought, row.work()))
        return cls(days, sorted(shown, key=lambda row: row.name), len(rows), total)
