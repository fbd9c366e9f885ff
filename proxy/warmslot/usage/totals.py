"""The totals, in memory."""

import datetime
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from warmslot.plugin import JSON, Record

KEYS = ("day", "name", "model")
COUNTS = ("requests", "reused_tokens", "evaluated_tokens", "generated_tokens")
MAX_DAYS = 400

Day: TypeAlias = defaultdict[str, defaultdict[str, Counter[str]]]
"""The `COUNTS` by name, then by model."""


def empty_day() -> Day:
    return defaultdict(lambda: defaultdict(Counter))


def day_of(now: float) -> str:
    return datetime.datetime.fromtimestamp(now, datetime.UTC).date().isoformat()


class Usage:
    def __init__(self) -> None:
        self.days: defaultdict[str, Day] = defaultdict(empty_day)
        self.unsaved: set[str] = set()

    def add(self, record: Record, now: float) -> bool:
        """Returns whether it counts. A request that failed does only if a server worked on it."""
        if record.status != 200 and not record.prompt_tokens:
            return False
        counts = (1, record.cached_tokens, record.prompt_tokens - record.cached_tokens, record.generated_tokens)
        if (day := day_of(now)) not in self.days and len(self.days) >= MAX_DAYS:
            del self.days[min(self.days)]
        self.days[day][record.caller][record.model].update(dict(zip(COUNTS, counts, strict=True)))
        self.unsaved.add(day)
        return True

    def catch_up(self, before: "Usage", after: "Usage") -> None:
        """Add what another process has counted between two readings of its totals."""
        for day, names in after.days.items():
            for name, models in names.items():
                for model, counts in models.items():
                    self.days[day][name][model].update(counts - before.days[day][name][model])
        self.unsaved |= after.unsaved

    def tokens_today(self, name: str, now: float) -> int:
        """What `tokens_per_day` limits. Reused tokens cost next to nothing, and are left out."""
        models = self.days.get(day_of(now), empty_day())[name]
        return sum(counts["evaluated_tokens"] + counts["generated_tokens"] for counts in models.values())

    def rows(self, day: str) -> Iterator[JSON]:
        for name, models in self.days.get(day, {}).items():
            for model, counts in models.items():
                yield {"day": day, "name": name, "model": model} | {count: counts[count] for count in COUNTS}
