"""`warmslot describe`."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmslot.cli.client import KEY_VARIABLE
from warmslot.cli.common import ConfigOption
from warmslot.config.reference import is_model_file
from warmslot.errors import SetupError
from warmslot.platform import event_loop

if TYPE_CHECKING:
    from warmslot.cli.image_batch.askers import Asker

DEFAULT_URL = "http://127.0.0.1:8080"


def describe(
    paths: Annotated[list[Path], typer.Argument(metavar="FILES_OR_FOLDER", help="Folders are searched in depth.")],
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", metavar="TEXT", help="What to ask about each image.")
    ] = "Describe this picture.",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Append here, and skip what it has.")
    ] = None,
    config: ConfigOption = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="NAME|REF", help="A model's name, or hf:ORG/REPO to start.")
    ] = None,
    url: Annotated[str | None, typer.Option(help=f"A running Warmslot. {DEFAULT_URL} if nothing is started.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, metavar="KEY", help="For that Warmslot.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="For each answer.")] = 256,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Images at once. By default, one more than the slots."),
    ] = None,
) -> None:
    """Ask a vision model about many images, and write a line of JSON for each."""
    import sys

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from warmslot.cli.image_batch import files
    from warmslot.cli.image_batch.batch import Batch
    from warmslot.cli.image_batch.results import open_results

    images = files.find(paths)
    asking = _asker(config, model, url, api_key, max_tokens)
    # A bar would be drawn over results that go to the same screen.
    is_hidden = output is None and sys.stdout.isatty()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=is_hidden)

    async def run() -> Batch:
        with open_results(output, prompt) as results:
            async with asking as asker:
                with progress:
                    bar = progress.add_task("Describing", total=len(images))
                    batch = Batch(asker, results, prompt, lambda: progress.advance(bar))
                    await batch.run(images, jobs)
        return batch

    counts = event_loop.run(run()).counts
    typer.echo(
        f"{counts['described']} described, {counts['skipped']} done before, {counts['failed']} failed.", err=True
    )
    raise typer.Exit(1 if counts["failed"] else 0)


def _asker(
    config: Path | None, model: str | None, url: str | None, key: str | None, max_tokens: int
) -> AbstractAsyncContextManager["Asker"]:
    from warmslot.cli.image_batch import askers
    from warmslot.config_loader import ConfigSource

    is_reference = model is not None and is_model_file(model)
    if url and (config or is_reference):
        raise SetupError("--url names a Warmslot that is running. Leave out --config, and give --model as a name.")
    if is_reference:
        setup = ConfigSource(config, model).load()
        return askers.started(setup, list(setup.config.models)[-1], max_tokens)
    if config:
        return askers.started(ConfigSource(config).load(), model, max_tokens)
    return askers.running(url or DEFAULT_URL, key, model, max_tokens)
