"""A comparison, for people and for programs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from warmslot.bench.cases import CASES, DRAFTING
from warmslot.bench.comparison import Comparison
from warmslot.bench.lineup import Entry, Spread, gains_by_drafting, losses_by_drafting, ratios
from warmslot.bench.search import NOISE
from warmslot.observability.units import counted, duration, size
from warmslot.plugin import JSON

VERSION = 1


def as_json(comparison: Comparison) -> JSON:
    return {
        "version": VERSION,
        "model": comparison.model,
        "machine": asdict(comparison.speeds),
        "sizes": asdict(comparison.sizes),
        "rounds": comparison.rounds,
        "seconds": comparison.seconds,
        "results": [_result(entry, comparison) for entry in comparison.entries],
        "suggested_args": DRAFTING.split() if gains_by_drafting(comparison.entries) else [],
    }


def _result(entry: Entry, comparison: Comparison) -> JSON:
    result: JSON = {"case": entry.name, "server": entry.server, "flags": entry.flags, "failure": entry.failure}
    if not entry.runs:
        return result
    result["first_token_seconds"] = asdict(entry.first_token)
    result["total_seconds"] = asdict(entry.total)
    result["evaluated_tokens"] = entry.evaluated
    result["memory_bytes"] = entry.memory
    result["written_bytes"] = entry.written
    if over_best := ratios(entry, comparison.entries):
        result["first_token_ratio"], result["total_ratio"] = over_best
    return result


def as_text(comparison: Comparison) -> Iterator[RenderableType]:
    speeds = comparison.speeds
    sizes = comparison.sizes
    yield Text(f"{comparison.model} on {speeds.device}, llama.cpp {speeds.build}")
    yield Text(
        f"Conversations of {sizes.tokens:,} tokens, pauses of {sizes.pause_seconds:g} s, "
        f"{counted(comparison.rounds, 'round')} in {duration(comparison.seconds)}"
    )
    yield _table(comparison)
    yield Text("A ratio is Warmslot's time over the bare server's best. Under 1 is faster.")
    yield from map(Text, _remarks(comparison))


def _table(comparison: Comparison) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Case, and server", no_wrap=True)
    for heading in ("First token, ms", "Ratio", "Total, s", "Ratio", "Memory", "Written"):
        table.add_column(heading, justify="right")
    case = None
    for entry in comparison.entries:
        if entry.case is not case:
            case = entry.case
            table.add_row(Text(case.title, style="bold"))
        table.add_row(f"  {entry.server} {entry.flags}", *_cells(entry, comparison))
    return table


def _cells(entry: Entry, comparison: Comparison) -> list[RenderableType]:
    if not entry.runs:
        return [Text("failed", style="red")]
    first_token, total = map(_ratio, ratios(entry, comparison.entries) or (None, None))
    return [
        _spread(entry.first_token, 1000, ",.0f"),
        first_token,
        _spread(entry.total, 1, ".1f"),
        total,
        size(entry.memory),
        size(entry.written),
    ]


def _spread(spread: Spread, scale: int, form: str) -> str:
    median, least, most = (format(scale * value, form) for value in (spread.median, spread.least, spread.most))
    return median if least == most else f"{median} ({least}-{most})"


def _ratio(ratio: float | None) -> Text:
    if ratio is None:
        return Text()
    if ratio > 1 + NOISE:
        return Text(f"{ratio:.2f}", style="red")
    return Text(f"{ratio:.2f}", style="green" if ratio < 1 - NOISE else "")


def _remarks(comparison: Comparison) -> Iterator[str]:
    entries = comparison.entries
    defaults = [entry for entry in entries if entry.is_warmslot and not entry.flags]
    lost = [entry.name for entry in defaults if max(ratios(entry, entries) or [0]) > 1 + NOISE]
    if lost:
        yield f"Warmslot was slower in: {'; '.join(CASES[name].title.lower() for name in lost)}."
    for entry in entries:
        if entry.failure:
            yield f"{entry.case.title}: {entry.server} {entry.flags} failed: {entry.failure}"
    yield from remarks_on_drafting(entries)


def remarks_on_drafting(entries: Sequence[Entry]) -> Iterator[str]:
    """The setting is named only if it gains somewhere, and then with what it costs elsewhere."""
    gains = gains_by_drafting(entries)
    if gains:
        for name, speed in (gains | losses_by_drafting(entries)).items():
            yield f"{CASES[name].title} is {speed:.2f} times as fast with `args: {DRAFTING}`."
