"""The totals in memory, and holding a caller to its `tokens_per_day`."""

import datetime
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from warmslot.errors import RequestError
from warmslot.plugin import Caller, Record

KEYS = ("day", "name", "model")
COUNTS = ("requests", "reused_tokens", "evaluated_tokens", "generated_tokens")
MAX_DAYS = 400
MAX_PEOPLE = 1000
"""Of one key, on one day. Any more are counted under the key's own name."""
DAY_SECONDS = 24 * 3600
FORGOTTEN = "(forgotten)"
"""The name under which the totals of forgotten keys are kept."""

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


def key_name_of(name: str) -> str:
    """A person's name is `KEY_NAME/PERSON`, and the name of a key that has people holds no slash."""
    return name.partition("/")[0]


class Usage:
    """It holds the last `MAX_DAYS` days with any use."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.days: defaultdict[str, Day] = defaultdict(empty_day)
        self.unsaved: set[str] = set()
        """Days that have changed since the last save."""
        self.forgotten: set[str] = set()
        """Names that the next save must remove from the disk."""
        self.saver: Callable[[Usage], Awaitable[None]] | None = None
        for day, name, model, *counts in rows:
            self.days[day][name][model] = Counter(dict(zip(COUNTS, counts, strict=True)))
        self._drop_oldest()

    def add(self, record: Record, now: float, *, is_person: bool = False) -> bool:
        """Returns whether it counts. A request that failed does only if a server worked on it."""
        if record.status != 200 and not record.prompt_tokens:
            return False
        day = day_of(now)
        name = record.caller
        if is_person and not self.has_room_for(name, now):
            name = key_name_of(name)
        self.days[day][name][record.model].update(
            requests=1,
            reused_tokens=record.cached_tokens,
            evaluated_tokens=record.prompt_tokens - record.cached_tokens,
            generated_tokens=record.generated_tokens,
        )
        self.unsaved.add(day)
        self._drop_oldest()
        return True

    @property
    def names(self) -> set[str]:
        return {name for day in self.days.values() for name in day}

    def forget(self, name: str, *, heir: str = FORGOTTEN) -> int:
        """Add the name's totals to the `heir`'s, and count its rows. A save takes the name off the disk."""
        count = 0
        for day in self.days.values():
            for model, counts in day.pop(name, {}).items():
                day[heir][model].update(counts)
                count += 1
        self.unsaved |= self.days.keys()
        self.forgotten.add(name)
        return count

    async def save(self) -> None:
        """Now, and not at the next interval. If that fails, `forgotten` keeps its names."""
        if self.saver:
            await self.saver(self)
        else:
            self.forgotten.clear()

    def catch_up(self, before: "Usage", after: "Usage") -> None:
        """Add what another process has counted between two readings of its totals."""
        for day, names in after.days.items():
            for name, models in names.items():
                for model, counts in models.items():
                    self.days[day][name][model].update(counts - before.days[day][name][model])

    def tokens_today(self, name: str, now: float, *, with_people: bool = False) -> int:
        """What `tokens_per_day` limits. Reused tokens cost next to nothing, and are left out."""
        today = self._today(now)
        names = [name, *_people_of(name, today)] if with_people else [name]
        rows = (counts for one in names for counts in today.get(one, {}).values())
        return sum(counts["evaluated_tokens"] + counts["generated_tokens"] for counts in rows)

    def has_room_for(self, person: str, now: float) -> bool:
        today = self._today(now)
        return person in today or len(_people_of(key_name_of(person), today)) < MAX_PEOPLE

    def rows(self, days: Iterable[str]) -> Iterator[Row]:
        for day in days:
            for name, models in self.days.get(day, {}).items():
                for model, counts in models.items():
                    yield Row(day, name, model, *(counts[count] for count in COUNTS))

    def _today(self, now: float) -> Day:
        return self.days.get(day_of(now), empty_day())

    def _drop_oldest(self) -> None:
        while len(self.days) > MAX_DAYS:
            del self.days[min(self.days)]


def _people_of(key_name: str, day: Day) -> list[str]:
    start = f"{key_name}/"
    return [name for name in day if name.startswith(start)]


def quota_refusal(usage: Usage, caller: Caller, now: float) -> RequestError | None:
    person = caller.person
    if person and person.tokens_per_day and not usage.has_room_for(person.name, now):
        return _until_midnight(f"This key may bring {MAX_PEOPLE} people a day.", "too_many_people", now)
    for who, holder in (("person", person), ("key", caller)):
        if not (holder and holder.tokens_per_day):
            continue
        used = usage.tokens_today(holder.name, now, with_people=holder.has_people)
        if used >= holder.tokens_per_day:
            limit = f"This {who} may use {holder.tokens_per_day} tokens a day (`tokens_per_day`)"
            return _until_midnight(f"{limit}, and has used {used}.", "token_limit_exceeded", now)
    return None


def _until_midnight(problem: str, code: str, now: float) -> RequestError:
    wait = math.ceil(DAY_SECONDS - now % DAY_SECONDS)
    return RequestError(f"{problem} The count starts again at midnight UTC.", status=429, code=code, retry_after=wait)
