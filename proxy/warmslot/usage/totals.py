"""The totals in memory, and holding a caller to its `tokens_per_day`."""

import datetime
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from warmslot.errors import RequestError
from warmslot.plugin import Caller, Record

KEYS = ("day", "name", "model")
COUNTS = ("requests", "reused_tokens", "evaluated_tokens", "generated_tokens")
MAX_DAYS = 400
DAY_SECONDS = 24 * 3600

Day: TypeAlias = defaultdict[str, defaultdict[str, Counter[str]]]
"""The `COUNTS` by name, then by model."""


class Row(NamedTuple):
    day: str
    name: str
    model: str
    requests: int
    reused_tokens: int
    evaluated_tokens: int
    generated_tokens: int


def empty_day() -> Day:
    return defaultdict(lambda: defaultdict(Counter))


def day_of(now: float) -> str:
    return datetime.datetime.fromtimestamp(now, datetime.UTC).date().isoformat()


class Usage:
    """It holds the last `MAX_DAYS` days with any use."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.days: defaultdict[str, Day] = defaultdict(empty_day)
        self.unsaved: set[str] = set()
        """Days that have changed since the last save."""
        self.forgotten: set[str] = set()
        """Names that the next save must remove from the disk."""
        for day, name, model, *counts in rows:
            self.days[day][name][model] = Counter(dict(zip(COUNTS, counts, strict=True)))
        self._drop_oldest()

    def add(self, record: Record, now: float) -> bool:
        """Returns whether it counts. A request that failed does only if a server worked on it."""
        if record.status != 200 and not record.prompt_tokens:
            return False
        day = day_of(now)
        self.days[day][record.caller][record.model].update(
            requests=1,
            reused_tokens=record.cached_tokens,
            evaluated_tokens=record.prompt_tokens - record.cached_tokens,
            generated_tokens=record.generated_tokens,
        )
        self.unsaved.add(day)
        self._drop_oldest()
        return True

    def forget(self, name: str) -> None:
        """After the next save, the name is in no file of usage."""
        for names in self.days.values():
            names.pop(name, None)
        self.forgotten.add(name)

    def catch_up(self, before: "Usage", after: "Usage") -> None:
        """Add what another process has counted between two readings of its totals."""
        for day, names in after.days.items():
            for name, models in names.items():
                for model, counts in models.items():
                    self.days[day][name][model].update(counts - before.days[day][name][model])

    def tokens_today(self, name: str, now: float) -> int:
        """What `tokens_per_day` limits. Reused tokens cost next to nothing, and are left out."""
        models = self.days.get(day_of(now), empty_day())[name]
        return sum(counts["evaluated_tokens"] + counts["generated_tokens"] for counts in models.values())

    def rows(self, days: Iterable[str]) -> Iterator[Row]:
        for day in days:
            for name, models in self.days.get(day, {}).items():
                for model, counts in models.items():
                    yield Row(day, name, model, *(counts[count] for count in COUNTS))

    def _drop_oldest(self) -> None:
        while len(self.days) > MAX_DAYS:
            del self.days[min(self.days)]


def quota_refusal(usage: Usage, caller: Caller, now: float) -> RequestError | None:
    if not caller.tokens_per_day:
        return None
    used = usage.tokens_today(caller.name, now)
    if used < caller.tokens_per_day:
        return None
    message = (
        f"This key may use {caller.tokens_per_day} tokens a day (`tokens_per_day`), and has used {used}. "
        "The count starts again at midnight UTC."
    )
    wait = math.ceil(DAY_SECONDS - now % DAY_SECONDS)
    return RequestError(message, status=429, code="token_limit_exceeded", retry_after=wait)
