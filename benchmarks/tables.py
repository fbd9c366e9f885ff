"""Results as Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.replay import Counts, Result
from benchmarks.simulation import Scaling

MEASURES: dict[str, Callable[[Counts], float]] = {
    "Waited tokens, as a multiple of the floor": lambda counts: counts.waited_ratio,
    "All work, as a multiple of the distinct tokens": lambda counts: counts.work_ratio,
}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def comparison(results: Mapping[str, Sequence[Result]], contenders: Sequence[str]) -> str:
    """A table for each measure, with a row for each workload."""
    sections = []
    for title, measure in MEASURES.items():
        rows = [[name, *(_best(runs, who, measure) for who in contenders)] for name, runs in results.items()]
        sections += [f"{title}:", markdown(["Workload", *contenders], rows)]
    return "\n\n".join(sections)


def loads(results: Mapping[str, Sequence[Result]]) -> str:
    rows = [
        [name, run.label, ", ".join(map(str, run.counts.work_by_server))]
        for name, runs in results.items()
        for run in runs
    ]
    return markdown(["Workload", "Contender", "Tokens evaluated by each server"], rows)


def growth(small: Scaling, large: Scaling) -> str:
    pairs = {
        "Decision, median, ms": (small.median_ms, large.median_ms),
        "Decision, 99th percentile, ms": (small.p99_ms, large.p99_ms),
        "Memory, MB": (small.megabytes, large.megabytes),
        "Share of prompt tokens reused": (small.reused_share, large.reused_share),
    }
    sizes = [f"{run.slots:,} slots, {run.conversations:,} conversations" for run in (small, large)]
    rows = [[name, f"{a:.3g}", f"{b:.3g}", f"{b / a:.1f}"] for name, (a, b) in pairs.items()]
    return markdown(["Measure", *sizes, "Ratio"], rows)


def _best(runs: Sequence[Result], contender: str, measure: Callable[[Counts], float]) -> str:
    best = min((run for run in runs if run.contender == contender), key=lambda run: measure(run.counts))
    return f"{measure(best.counts):.2f}" + (f" (`{best.setting}`)" if best.setting else "")
