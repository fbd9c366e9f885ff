"""The benchmarks' command line. Tables go to standard output and to a folder, and progress to standard error."""

import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import orjson
import typer

from benchmarks import (
    album,
    background,
    eviction,
    fairness,
    footprint,
    idle_plugins,
    largest,
    latency,
    long_prompt,
    misses,
    overhead,
    real_size,
    saves,
    shared,
    simulation,
    tables,
    thinker,
)
from benchmarks.contenders import CONTENDERS, GATEWAYS, PEERS, tunings
from benchmarks.contenders.ollama import ollama_program
from benchmarks.isolation import isolate
from benchmarks.packages import installed
from benchmarks.replay import Result, replay
from benchmarks.rig import MODELS, Rig
from benchmarks.support import models
from benchmarks.workloads import catalogue, replays

TIMED = {
    ("full", "team"): "tuned -sps 0.9",
    ("full", "agents"): "tuned -sps 0",
    ("hybrid", "agents"): "tuned -sps 0",
    ("full", "new_session"): "tuned -sps 0",
    ("full", "restart"): "bare",
    ("full", "strangers"): "bare",
    ("full", "chat"): "bare",
}
"""Each with the setting in which the bare server waits for the fewest tokens."""
TIMED_RUNS = 3
KINDS = ("plain", "hybrid", "sliding-window")
ON_EVERY_KIND = ("sessions", "second_thoughts", "agents", "crowd", "rush", "restart", "thinking")
TRACES = ("claude-code", "tau-bench")


@dataclass(frozen=True)
class Run:
    workloads: list[str] | None
    contenders: list[str] | None
    templates: Path | None
    traces: Path | None
    threads: int
    seed: int
    out: Path

    def template(self, name: str) -> Path:
        return self.templates / f"{name}.jinja" if self.templates else thinker.TEMPLATE

    def replay(self, model: str, plan: Mapping[str, Iterable[str]], threads: int = 1) -> tables.Results:
        known = catalogue(rig := Rig(model=MODELS[model], threads=threads), self.template("qwen3"))
        known |= replays(rig, self.template("qwen3_5_think"), self.traces) if self.traces else {}
        results: dict[str, list[Result]] = {name: [] for name in plan if name in (self.workloads or plan)}
        for name, runs in results.items():
            for run in replay(
                known[name], [who for who in plan[name] if who.split()[0] in (self.contenders or CONTENDERS)], self.seed
            ):
                runs.append(run)
                counts = run.counts
                figures = (
                    counts and f"waited {counts.waited_ratio:.2f}, work {counts.work_ratio:.2f}, {counts.seconds:.3f} s"
                )
                typer.echo(f"{model}, {name}, {run.label}: {figures or run.reason}", err=True)
        with (self.out / "runs.jsonl").open("ab") as file:
            file.write(orjson.dumps({model: results}, option=orjson.OPT_APPEND_NEWLINE))
        return results


def _tokens(run: Run) -> str:
    everyone = ["warmslot", "bare", *tunings("plain"), "ollama", "llama-cpp-python"]
    plan = dict.fromkeys(catalogue(Rig()), everyone) | {
        name: ["warmslot"] for name in ("overflow-pause", "sampled-pause", "clock-pause")
    }
    plan["team"] = [*everyone, *GATEWAYS]
    results = run.replay("one-layer", plan)
    return f"{tables.comparison(results)}\n\n{tables.loads(results)}"


def _on_every_kind(run: Run, workloads: Iterable[str]) -> str:
    plans = {model: dict.fromkeys(workloads, ("warmslot", "bare", *tunings(model))) for model in KINDS}
    results = {f"{name}, {model}": runs for model in KINDS for name, runs in run.replay(model, plans[model]).items()}
    return tables.comparison(dict(sorted(results.items())))


def _time(run: Run) -> str:
    results: dict[str, Sequence[Result]] = {}
    for (model, name), best in TIMED.items():
        for runs in run.replay(model, {name: ["warmslot", best] * TIMED_RUNS}, run.threads).values():
            results[f"{name}, {model}"] = runs
    return tables.times(results)


def _traces(run: Run) -> str:
    if not run.traces:
        return "Not run: it needs `--traces`."
    return f"{_on_every_kind(run, TRACES)}\n\n{eviction.report(run.traces)}"


SECTIONS: dict[str, Callable[[Run], str]] = {
    "traces": _traces,
    "models": lambda run: _on_every_kind(run, ON_EVERY_KIND),
    "tokens": _tokens,
    "time": _time,
    "real-size": lambda run: real_size.report(run.threads),
    "long-prompt": lambda run: long_prompt.report(run.threads),
    "saves": lambda run: saves.report(),
    "shared": lambda run: shared.report(run.threads, run.traces, run.template("qwen3_5_think")),
    "misses": lambda run: misses.report(run.seed),
    "album": lambda run: album.report(run.threads),
    "fairness": lambda run: fairness.report(run.threads),
    "background": lambda run: background.report(run.threads),
    "latency": lambda run: latency.report(run.template("qwen3_5_think")),
    "cpu": lambda run: overhead.cpu_report(),
    "plugins": lambda run: idle_plugins.report(),
    "footprint": lambda run: footprint.report(),
    "memory": lambda run: overhead.memory_report(),
    "largest": lambda run: largest.report(),
    "scheduler": lambda run: simulation.report(seed=run.seed),
}


def main(
    sections: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SECTIONS)}. By default, all.")
    ] = None,
    workload: Annotated[
        list[str] | None, typer.Option("--workload", "-w", help=f"Only these of {', '.join(catalogue(Rig()))}.")
    ] = None,
    contender: Annotated[
        list[str] | None, typer.Option("--contender", "-c", help=f"Only these of {', '.join(CONTENDERS)}.")
    ] = None,
    templates: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="Holds qwen3.jinja and qwen3_5_think.jinja, to use for ours."),
    ] = None,
    traces: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Holds claude-code/, tau-bench/ and mooncake/.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="For each server of the full model.")] = 1,
    seed: Annotated[int, typer.Option(help="Chooses the prose and the order of turns.")] = 1,
    out: Annotated[Path, typer.Option(file_okay=False, help="For the tables and each run's figures.")] = Path(
        "benchmark-results"
    ),
) -> None:
    """Measure Warmslot beside bare llama-server and its peers."""
    _check(sections, SECTIONS, "SECTIONS")
    _check(workload, [*catalogue(Rig()), *TRACES], "--workload")
    _check(contender, CONTENDERS, "--contender")
    chosen = sections or list(SECTIONS)
    if peers := set(PEERS if "tokens" in chosen else ()).intersection(contender or PEERS):
        for peer in peers:
            ollama_program() if peer == "ollama" else installed(peer)
        models.llama_server(), models.one_layer_model()
        if "album" in chosen:
            models.vision_model()
        isolate()
    out.mkdir(parents=True, exist_ok=True)
    run = Run(workload, contender, templates and templates.resolve(), traces and traces.resolve(), threads, seed, out)
    if failed := [name for name in chosen if not _run_section(name, run)]:
        sys.exit(f"These sections failed: {', '.join(failed)}")


def _run_section(name: str, run: Run) -> bool:
    """A failure is shown, and does not cost the hours of the other sections."""
    try:
        text = f"## {name}\n\n{SECTIONS[name](run).strip()}\n"
    except Exception:
        traceback.print_exc()
        return False
    (run.out / f"{name}.md").write_text(text)
    typer.echo(text)
    return True


def _check(names: Iterable[str] | None, known: Collection[str], option: str) -> None:
    if unknown := [name for name in names or () if name not in known]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(known)}", param_hint=option)


if __name__ == "__main__":
    typer.run(main)
