"""Replaying one workload against contenders, and counting."""

import statistics
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import CONTENDERS, Entrant, UnableError
from benchmarks.ruler import Ruler
from benchmarks.scene import Scene
from benchmarks.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Counts:
    """Of prompt tokens, unless named otherwise."""

    waited: int
    floor: int
    distinct: int
    work_by_server: list[int]
    refused_turns: int = 0

    seconds: float = 0.0
    """The mean wait for a follow-up turn's reply. Most workloads' replies are one token."""

    @property
    def waited_ratio(self) -> float:
        return self.waited / self.floor

    @property
    def work_ratio(self) -> float:
        return sum(self.work_by_server) / self.distinct


@dataclass(frozen=True)
class Result:
    contender: str
    setting: str

    counts: Counts | None
    """None if it can't run the workload."""

    reason: str = ""

    @property
    def label(self) -> str:
        return f"{self.contender} {self.setting}".strip()


def replay(workload: Workload, contenders: Iterable[str], seed: int) -> Iterator[Result]:
    """Each contender, in each of its settings, starts cold and gets the same script. A name may choose one."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch, Ruler.open(workload.rig, Path(scratch)) as ruler:
        for name, _, only in (label.partition(" ") for label in contenders):
            for setting, entrant in CONTENDERS[name].items():
                if only not in ("", setting):
                    continue
                try:
                    yield Result(name, setting, count(workload, entrant, ruler, seed))
                except UnableError as reason:
                    yield Result(name, setting, None, str(reason))


def count(workload: Workload, entrant: Entrant, ruler: Ruler, seed: int) -> Counts:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        with entrant(workload.rig, Path(scratch)) as contender:
            workload.script(scene := Scene(contender, ruler, seed))
        exchanges = scene.exchanges
        work = contender.work(sum(exchange.waited for exchange in exchanges))
    distinct = ruler.distinct(turn.body for turn in exchanges)
    # A trace has no turns of its own making. All its requests count, against an unbounded cache.
    turns = [turn for turn in exchanges if turn.follows] or exchanges
    floor = sum(ruler.floor(turn.new, after_cut=turn.follows.was_cut) for turn in turns if turn.follows)
    return Counts(
        waited=sum(turn.waited for turn in turns),
        floor=floor or distinct,
        distinct=distinct,
        work_by_server=work,
        refused_turns=scene.refused,
        seconds=statistics.mean(turn.seconds for turn in turns),
    )
