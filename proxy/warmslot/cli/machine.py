"""`warmslot doctor`, `warmslot bench` and `warmslot tune`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from warmslot.cli.common import ConfigOption, ModelOption
from warmslot.errors import SetupError
from warmslot.platform import event_loop


def doctor(config: ConfigOption = None, model: ModelOption = None) -> None:
    """Show the binary, devices and features, and load each model in turn to see what it can use."""
    from warmslot.cli.diagnosis import Doctor
    from warmslot.config_loader import ConfigSource

    examiner = Doctor(ConfigSource(config, model).load())
    logging.getLogger("warmslot.models").setLevel(logging.ERROR)  # The report says it all.

    async def show() -> None:
        async for line in examiner.report():
            typer.echo(line)

    event_loop.run(show())
    if examiner.failures:
        raise typer.Exit(1)


def bench(
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="REF", help="A GGUF file, hf:ORG/REPO, or a model of --config."),
    ] = None,
    config: ConfigOption = None,
    cases: Annotated[
        list[str] | None, typer.Option("--case", metavar="NAME", help="Only this case. It may be repeated.")
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, metavar="N", help="The time to fit the work to.")] = 300,
    tokens: Annotated[
        int | None, typer.Option(min=64, max=2**20, metavar="N", help="A conversation's length, whatever the time.")
    ] = None,
    pause: Annotated[
        float | None, typer.Option(min=0, max=600, metavar="SECONDS", help="How long a person reads a reply.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, max=100, metavar="N", help="Runs of each server.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and no table.")] = False,
) -> None:
    """Time Warmslot against a bare llama-server, on this machine and your model."""
    import orjson
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from warmslot.bench import report
    from warmslot.bench.cases import CASES
    from warmslot.bench.comparison import Agenda, compare
    from warmslot.bench.servers import Subject
    from warmslot.strict import suggest

    names = list(dict.fromkeys(cases or CASES))
    for name in names:
        if name not in CASES:
            raise SetupError(f"There is no case `{name}`. {suggest(name, list(CASES))}")
    subject = Subject.find(model, config)
    agenda = Agenda(cases=names, seconds=seconds, tokens=tokens, pause_seconds=pause, rounds=rounds)

    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    # Drawing takes CPU time from the servers, so it is done seldom.
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=1) as progress:
        task = progress.add_task("Starting", total=None)

        def show(description: str, done: int, total: int) -> None:
            progress.update(task, description=description, completed=done, total=total)
            if not progress.console.is_terminal:
                progress.console.print(f"{done}/{total} {description}")

        comparison = event_loop.run(compare(subject, agenda, show))

    if as_json:
        typer.echo(orjson.dumps(report.as_json(comparison), option=orjson.OPT_INDENT_2))
    else:
        console = Console(width=None if sys.stdout.isatty() else 130)
        for part in report.as_text(comparison):
            console.print(part)
    if any(entry.failure for entry in comparison.entries):
        raise typer.Exit(1)


def tune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, hf:ORG/REPO, or a model of --config.")],
    config: ConfigOption = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, max=2**20, metavar="N", help="The length of your usual prompt.")
    ] = 512,
    reply_tokens: Annotated[
        int, typer.Option(min=1, max=2**16, metavar="N", help="The length of your usual reply.")
    ] = 32,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="A usual image, for a vision model.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="Requests timed for each setting.")] = 3,
    draft_seconds: Annotated[
        int, typer.Option(min=0, metavar="N", help="The time for trying n-gram drafting. 0 leaves that out.")
    ] = 120,
) -> None:
    """Find the fastest threads, flash attention, batch sizes and drafting, and print the YAML to paste."""
    import yaml

    from warmslot.bench.search import candidates, search
    from warmslot.bench.servers import Subject
    from warmslot.bench.tuning import Tuner, sample_image, try_drafting, untuned, words
    from warmslot.llamacpp import drafts
    from warmslot.platform.machine import usable_cores

    subject = Subject.find(model, config)
    if image and not subject.weights.mmproj:
        raise SetupError(f"`{subject.name}` has no projector, so it can't be given an image.")
    tuner = Tuner(
        subject=subject,
        prompt_tokens=prompt_tokens,
        reply_tokens=reply_tokens,
        image=sample_image(image) if subject.weights.mmproj else None,
        repeats=repeats,
        report=lambda choice, result: typer.echo(f"{' '.join(words(choice)) or 'defaults'}: {result}", err=True),
    )
    options = candidates(prompt_tokens, usable_cores(), os.cpu_count() or 1)
    verdict = event_loop.run(search(options, tuner.measure))
    if not verdict:
        raise SetupError("The model does not run with the defaults, so there is nothing to compare.")

    job = f"{prompt_tokens} prompt tokens{', an image' * bool(tuner.image)} and {reply_tokens} reply tokens"
    gain = f"{verdict.seconds:.3f} s with these, {verdict.default_seconds / verdict.seconds:.2f} times as fast"
    typer.echo(f"# {job}: {verdict.default_seconds:.3f} s with the defaults")
    typer.echo(f"# {gain if verdict.choice else 'No setting was clearly faster.'}")
    args = [*untuned(subject.config.args), *words(verdict.choice)]
    if draft_seconds and not drafts.are_on(args):

        def show(description: str, done: int, total: int) -> None:
            typer.echo(f"Drafting, {done}/{total}: {description}", err=True)

        drafting = event_loop.run(try_drafting(subject, args, draft_seconds, show))
        for remark in drafting.remarks:
            typer.echo(f"# {' '.join(remark.split())}")  # An error's further lines would be taken for YAML.
        args += drafting.args
    entry = {"model": subject.config.model, "args": args}
    document = {"models": {subject.name: entry}}
    typer.echo(yaml.safe_dump(document, default_flow_style=None, sort_keys=False, width=200), nl=False)
