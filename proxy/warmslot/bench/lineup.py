"""Who runs each case, and how they compare."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from warmslot.bench.cases import CASES, DRAFTING, Case
from warmslot.bench.search import NOISE
from warmslot.bench.stage import Run


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        return cls(statistics.median(samples), min(samples), max(samples))


@dataclass
class Entry:
    """One server with one setting, in one case: a row of the table."""

    name: str
    is_warmslot: bool
    flags: str = ""
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None

    @property
    def case(self) -> Case:
        return CASES[self.name]

    @property
    def server(self) -> str:
        return "warmslot" if self.is_warmslot else "llama-server"

    @property
    def first_token(self) -> Spread:
        """Each run gives its mean, as a median would hide the few cold turns that a cache is there to prevent."""
        waits = [[timing.first_token for timing in run.timings] for run in self.runs]
        means = [statistics.mean(one) for one in waits]
        return Spread(statistics.median(means), min(map(min, waits)), max(map(max, waits)))

    @property
    def total(self) -> Spread:
        return Spread.of([run.seconds for run in self.runs])

    @property
    def evaluated(self) -> int:
        return round(statistics.mean(timing.evaluated for run in self.runs for timing in run.timings))

    @property
    def memory(self) -> int:
        return max(run.memory for run in self.runs)

    @property
    def written(self) -> int:
        return max(run.written for run in self.runs)

    def always_beats(self, other: "Entry") -> bool:
        """Whether each reply ended sooner than the other's same reply, by more than noise."""
        ours = [timing.last_token for run in self.runs for timing in run.timings]
        theirs = [timing.last_token for run in other.runs for timing in run.timings]
        return bool(ours and theirs) and all(a < b * (1 - NOISE) for a, b in zip(ours, theirs, strict=False))


def entries_of(name: str, *, can_draft: bool) -> Iterator[Entry]:
    case = CASES[name]
    yield Entry(name, is_warmslot=True)
    yield Entry(name, is_warmslot=False)
    for flags in case.tunings:
        yield Entry(name, is_warmslot=False, flags=flags)
    if case.drafts and can_draft:
        yield Entry(name, is_warmslot=True, flags=DRAFTING)
        yield Entry(name, is_warmslot=False, flags=DRAFTING)


def ratios(entry: Entry, entries: Sequence[Entry]) -> tuple[float, float] | None:
    """Its time to the first token, and its total time, each over the bare server's best in the same case."""
    rivals = [other for other in entries if other.name == entry.name and other.runs and not other.is_warmslot]
    if not (entry.is_warmslot and entry.runs and rivals):
        return None
    first_token = entry.first_token.median / min(rival.first_token.median for rival in rivals)
    total = entry.total.median / min(rival.total.median for rival in rivals)
    return first_token, total


def gains_by_drafting(entries: Sequence[Entry]) -> dict[str, float]:
    """The cases in which Warmslot gains beyond the noise, each with how many times as fast it is."""
    return {
        plain.name: plain.total.median / drafting.total.median
        for plain, drafting in _drafting_pairs(entries)
        if drafting.always_beats(plain)
    }


def losses_by_drafting(entries: Sequence[Entry]) -> dict[str, float]:
    """The cases in which it may lose, likewise."""
    pairs = [(plain, drafting) for plain, drafting in _drafting_pairs(entries) if plain.runs and drafting.runs]
    speeds = {plain.name: plain.total.median / drafting.total.median for plain, drafting in pairs}
    return {name: speed for name, speed in speeds.items() if speed < 1 - NOISE}


def _drafting_pairs(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    ours = [entry for entry in entries if entry.is_warmslot]
    plain = {entry.name: entry for entry in ours if not entry.flags}
    return [(plain[entry.name], entry) for entry in ours if entry.flags == DRAFTING]
