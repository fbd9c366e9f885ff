"""`warmslot bench` on stand-ins: models with random weights, whose cached state is as large as a real model's.

A thin stand-in has next to no weights, so a CPU can run it. A whole one also computes as much as the real model.
`python -m benchmarks.real_size NAME FILE` writes a whole one, for `warmslot bench --model FILE` on a GPU.
"""

import asyncio
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import typer
import yaml

from benchmarks.support import model_builders, models
from benchmarks.support.model_builders import Geometry
from warmslot.bench.comparison import Options, compare
from warmslot.bench.lineup import Entry
from warmslot.bench.servers import Subject
from warmslot.bench.stage import Timing

_LARGE = Geometry(layers=32, width=4096, context=131072, writes_words=True)
STAND_INS = {
    # Llama 3.1 8B: 128 KiB a token.
    "plain": (model_builders.llama, replace(_LARGE, inner=14336, heads=32, kv_heads=8, head=128)),
    # Qwen3.5 9B: 32 KiB a token, and 50 MiB for the recurrent state and for each checkpoint.
    "hybrid": (
        model_builders.qwen35,
        replace(_LARGE, inner=12288, heads=16, kv_heads=4, head=256, state=128, key_heads=16, value_heads=32),
    ),
    # 1 MiB a token, so that a state of 0.5 GB takes a CPU only seconds to evaluate.
    "wide": (model_builders.llama, replace(_LARGE, inner=14336, heads=64, kv_heads=64, head=128)),
}
PAUSE_SECONDS = 3
MEASURES: dict[str, Callable[[Timing], float]] = {
    "wait": lambda timing: timing.first_token - timing.prefill,
    "first token": lambda timing: timing.first_token,
    "last token": lambda timing: timing.last_token,
}


class Row(NamedTuple):
    title: str
    model: str
    case: str
    tokens: int
    measure: str
    flags: str = ""


ROWS = [
    Row("Two chats of 0.5 GB swap, back to back", "wide", "swap", 400, "wait"),
    Row("The same, after a pause", "wide", "quiet-swap", 400, "wait"),
    Row("Two chats on a hybrid swap, back to back", "hybrid", "swap", 256, "wait"),
    Row("The same, after a pause", "hybrid", "quiet-swap", 256, "wait"),
    Row("Back to a chat of 0.5 GB, a pause after a side request", "wide", "side", 400, "wait"),
    Row("Four agents on a hybrid", "hybrid", "agents", 1024, "first token"),
    Row("A new chat beside idle ones", "plain", "newcomer", 1000, "last token"),
    Row("The same, with `-fa off`", "plain", "newcomer", 1000, "last token", "-fa off"),
    Row("A lone chat on SmolLM2-135M", "real", "chat", 256, "last token"),
]


def thin(name: str) -> Path:
    build, whole = STAND_INS[name]
    geometry = replace(whole, width=32, inner=32, heads=whole.kv_heads)
    return Path(models.built(f"thin-{name}.gguf", lambda path: build(models.full_model(), path, geometry)))


def report(threads: int) -> str:
    lines = ["| Case | Measure | Warmslot, ms | Bare at its best, ms | Ratio |", "|---|---|--:|--:|--:|"]
    for row in ROWS:
        ours, *rivals = (_mean_seconds(entry, row.measure) for entry in run(row, threads))
        best = min(rivals)
        lines.append(f"| {row.title} | {row.measure} | {1000 * ours:,.0f} | {1000 * best:,.0f} | {ours / best:.2f} |")
    note = f"A wait is the time to the first token, less the server's own prefill. A pause lasts {PAUSE_SECONDS} s."
    return "\n".join([*lines, "", note])


def run(row: Row, threads: int) -> list[Entry]:
    """Warmslot's entry comes first."""
    file = models.full_model() if row.model == "real" else thin(row.model)
    model = {"model": str(file), "args": f"--threads {threads} {row.flags}"}
    options = Options(cases=[row.case], tokens=row.tokens, pause_seconds=PAUSE_SECONDS, rounds=1)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        config = Path(scratch) / "warmslot.yaml"
        config.write_text(yaml.safe_dump({"llama_server": str(models.llama_server()), "models": {row.model: model}}))
        return asyncio.run(compare(Subject.find(row.model, config), options, lambda *_: None)).entries


def _mean_seconds(entry: Entry, measure: str) -> float:
    if entry.failure:
        raise RuntimeError(f"{entry.server} failed in `{entry.name}`: {entry.failure}")
    return statistics.mean(MEASURES[measure](timing) for one in entry.runs for timing in one.timings)


def write_whole(name: str, file: Path) -> None:
    build, geometry = STAND_INS[name]
    build(models.full_model(), file, geometry)


if __name__ == "__main__":
    typer.run(write_whole)
