"""The benchmarks' command line. Tables go to standard output, and progress to standard error."""

import statistics
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import orjson
import typer

from benchmarks import footprint, simulation, tables, thinker
from benchmarks.contenders import CONTENDERS
from benchmarks.replay import Result, replay
from benchmarks.rig import MODELS, Rig
from benchmarks.workloads import catalogue

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Seed = Annotated[int, typer.Option(help="Chooses the prose and the order of turns.")]
JsonFile = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures to this file.")]


@app.callback(invoke_without_command=True)
def workloads(
    context: typer.Context,
    workload: Annotated[
        list[str] | None, typer.Option("--workload", "-w", help=f"Any of {', '.join(catalogue(Rig()))}. Repeatable.")
    ] = None,
    contender: Annotated[
        list[str] | None, typer.Option("--contender", "-c", help=f"Any of {', '.join(CONTENDERS)}. Repeatable.")
    ] = None,
    model: Annotated[str, typer.Option(help=f"One of {', '.join(MODELS)}.")] = "one-layer",
    templates: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder whose qwen3.jinja is used for thinking.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, help="For each server.")] = 1,
    seed: Seed = 1,
    json_file: JsonFile = None,
) -> None:
    """Replay workloads against Warmslot and bare llama-server: all of them, unless some are chosen."""
    if context.invoked_subcommand:
        return
    template = templates.resolve() / "qwen3.jinja" if templates else thinker.TEMPLATE
    if not template.is_file():
        raise typer.BadParameter(f"there is no {template}", param_hint="--templates")
    _chosen([model], MODELS, "--model")
    known = catalogue(Rig(model=MODELS[model], threads=threads), template)
    contenders = _chosen(contender, CONTENDERS, "--contender")

    results: dict[str, list[Result]] = {name: [] for name in _chosen(workload, known, "--workload")}
    for name, runs in results.items():
        for run in replay(known[name], contenders, seed):
            runs.append(run)
            figures = f"waited {run.counts.waited_ratio:.2f}, all work {run.counts.work_ratio:.2f}"
            typer.echo(f"{name}, {run.label}: {figures}", err=True)
    typer.echo(tables.comparison(results, contenders))
    if replicated := {name: runs for name, runs in results.items() if known[name].rig.replicas > 1}:
        typer.echo("\n" + tables.loads(replicated))
    _write(json_file, {"model": model, "template": template.name, "seed": seed, "workloads": results})


@app.command("footprint")
def show_footprint(starts: Annotated[int, typer.Option(min=1)] = 5, json_file: JsonFile = None) -> None:
    """Measure how soon Warmslot answers after it is started, and its memory when idle."""
    runs = [footprint.measure() for _ in range(starts)]
    series = {
        "Seconds to the first answer of `/health`": [run.start_seconds for run in runs],
        "Idle resident memory, MB": [run.idle_megabytes for run in runs],
    }
    rows = [[name, f"{statistics.median(values):.2f}", f"{max(values):.2f}"] for name, values in series.items()]
    typer.echo(tables.markdown(["Measure", "Median", "Worst"], rows))
    _write(json_file, runs)


@app.command("scheduler")
def show_scheduler(
    slots: Annotated[int, typer.Option(min=80)] = 1000,
    conversations: Annotated[int, typer.Option(min=10)] = 100_000,
    turns: Annotated[int, typer.Option(min=2)] = 20_000,
    seed: Seed = 1,
    json_file: JsonFile = None,
) -> None:
    """Time the scheduler's decisions in a simulation, and in one a tenth of its size."""
    small, large = (simulation.measure(slots // part, conversations // part, turns, seed) for part in (10, 1))
    typer.echo(tables.growth(small, large))
    _write(json_file, [small, large])


def _chosen(names: Iterable[str] | None, known: Collection[str], option: str) -> list[str]:
    chosen = list(dict.fromkeys(names or known))
    if unknown := [name for name in chosen if name not in known]:
        raise typer.BadParameter(f"{unknown[0]} is not one of {', '.join(known)}", param_hint=option)
    return chosen


def _write(path: Path | None, figures: object) -> None:
    if path:
        path.write_bytes(orjson.dumps(figures, option=orjson.OPT_INDENT_2))


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
