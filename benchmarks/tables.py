"""Results as Markdown."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from benchmarks.replay import Counts, Result

Results: TypeAlias = Mapping[str, Sequence[Result]]
Measure: TypeAlias = Callable[[Counts], float]

WAITED = "Waited tokens, as a multiple of the floor"
WORK = "All work, as a multiple of the distinct tokens"
MEASURES: dict[str, tuple[Measure, str]] = {
    WAITED: (lambda counts: counts.waited_ratio, ".2f"),
    WORK: (lambda counts: counts.work_ratio, ".2f"),
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def comparison(results: Results, titles: Sequence[str] = (WAITED, WORK)) -> str:
    """A table for each measure, with a row for each workload, and why any cell is empty."""
    contenders = list(dict.fromkeys(run.contender for runs in results.values() for run in runs))
    sections = []
    for title in titles:
        rows = [[name, *(_cell(runs, who, title) for who in contenders)] for name, runs in results.items()]
        sections += [f"{title}:", markdown(["Workload", *contenders], rows)]
    unable = [
        f"- {name}, {run.label}: {run.reason}" for name, runs in results.items() for run in runs if not run.counts
    ]
    return "\n\n".join(filter(None, [*sections, "\n".join(unable)]))


def times(results: Results) -> str:
    rows = []
    for name, runs in results.items():
        groups = [[run for run in runs if (run.contender == "warmslot") is is_ours] for is_ours in (True, False)]
        ours, theirs = ([1000 * run.counts.seconds for run in group if run.counts] for group in groups)
        if ours and theirs:
            cells = [f"{statistics.median(one):,.0f} ({min(one):,.0f} to {max(one):,.0f})" for one in (ours, theirs)]
            sooner = statistics.median(theirs) / statistics.median(ours)
            rows.append([name, *cells, groups[1][0].setting or "default", f"{sooner:.2f}"])
    return markdown(["TTFT, ms: median (range)", "Warmslot", "Bare server", "Its best setting", "Times sooner"], rows)


def loads(results: Results) -> str:
    rows = [
        [name, run.label, ", ".join(map(str, run.counts.work_by_server))]
        for name, runs in results.items()
        for run in runs
        if run.counts and name.startswith("replicas")
    ]
    return markdown(["Workload", "Contender", "Tokens evaluated by each server"], rows) if rows else ""


def best(runs: Sequence[Result], contender: str, title: str) -> tuple[Counts, str] | None:
    own = [(run.counts, run.setting) for run in runs if run.contender == contender and run.counts]
    return min(own, key=lambda pair: MEASURES[title][0](pair[0]), default=None)


def _cell(runs: Sequence[Result], contender: str, title: str) -> str:
    if not (found := best(runs, contender, title)):
        return "-"
    (counts, setting), (measure, form) = found, MEASURES[title]
    if counts.refused_turns:
        return f"{counts.refused_turns} refused"
    return f"{measure(counts):{form}}" + (f" (`{setting}`)" if setting else "")
