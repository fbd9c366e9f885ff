"""Replaying one workload against contenders, and counting."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.contenders import CONTENDERS, Entrant
from benchmarks.ruler import Ruler
from benchmarks.scene import Scene
from benchmarks.workloads import Workload


@dataclass(frozen=True, kw_only=True)
class Counts:
    """All are prompt tokens."""

    waited: int
    floor: int
    distinct: int
    work_by_server: list[int]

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
    counts: Counts

    @property
    def label(self) -> str:
        return f"{self.contender} {self.setting}".strip()


def replay(workload: Workload, contenders: Iterable[str], seed: int) -> Iterator[Result]:
    """Each contender, in each of its settings, starts cold and gets the same script."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch, Ruler.open(workload.rig, Path(scratch)) as ruler:
        for name in contenders:
            for setting, entrant in CONTENDERS[name].items():
                yield Result(name, setting, _count(workload, entrant, ruler, seed))


def _count(workload: Workload, entrant: Entrant, ruler: Ruler, seed: int) -> Counts:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        with entrant(workload.rig, Path(scratch)) as contender:
            workload.script(scene := Scene(contender, ruler, seed))
        work = contender.logs.work()
    exchanges = scene.exchanges
    if sum(work) < sum(exchange.waited for exchange in exchanges):
        raise RuntimeError("The logs show less work than the replies report: this build's log is not understood.")
    return Counts(
        waited=sum(turn.waited for turn in exchanges if turn.follows),
        floor=sum(ruler.floor(turn.new, after_cut=turn.follows.was_cut) for turn in exchanges if turn.follows),
        distinct=ruler.distinct(turn.body for turn in exchanges),
        work_by_server=work,
    )
