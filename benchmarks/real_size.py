"""`warmslot bench` on stand-ins: models with random weights, whose cached state is as large as a real model's.

A thin stand-in has next to no weights, so a CPU can run it. A whole one also computes as much as the real model.
`python -m benchmarks.real_size NAME FILE` writes a whole one, for `warmslot bench --model FILE` on a GPU.
"""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path

import typer
import yaml
from rich.console import Console

from benchmarks.support import model_builders, models
from benchmarks.support.model_builders import Geometry
from warmslot.bench.comparison import Options, compare
from warmslot.bench.report import as_text
from warmslot.bench.servers import Subject

_LARGE = Geometry(layers=32, width=4096, context=131072, writes_words=True)
STAND_INS = {
    # Llama 3.1 8B: 128 KiB a token.
    "plain": (model_builders.llama, replace(_LARGE, inner=14336, heads=32, kv_heads=8, head=128)),
    # Qwen3.5 9B: 32 KiB a token, and 50 MiB for the recurrent state and for each checkpoint.
    "hybrid": (
        model_builders.qwen35,
        replace(_LARGE, inner=12288, heads=16, kv_heads=4, head=256, state=128, key_heads=16, value_heads=32),
    ),
}
CASES = {"plain": ("swap", "quiet-swap", "side", "newcomer", "restart"), "hybrid": ("swap", "quiet-swap", "agents")}
TOKENS = 4096


def thin(name: str) -> Path:
    build, whole = STAND_INS[name]
    geometry = replace(whole, width=32, inner=32, heads=whole.kv_heads)
    return Path(models.built(f"thin-{name}.gguf", lambda path: build(models.full_model(), path, geometry)))


def report(threads: int) -> str:
    console = Console(width=130)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch, console.capture() as captured:
        for name, cases in CASES.items():
            model = {"model": str(thin(name)), "args": f"--threads {threads}"}
            config = Path(scratch) / "warmslot.yaml"
            config.write_text(yaml.safe_dump({"llama_server": str(models.llama_server()), "models": {name: model}}))
            options = Options(cases=cases, tokens=TOKENS, pause_seconds=6, rounds=1)
            comparison = asyncio.run(compare(Subject.find(name, config), options, lambda *_: None))
            console.print(*as_text(comparison), sep="\n")
    return f"```text\n{captured.get()}```"


def write_whole(name: str, file: Path) -> None:
    build, geometry = STAND_INS[name]
    build(models.full_model(), file, geometry)


if __name__ == "__main__":
    typer.run(write_whole)
