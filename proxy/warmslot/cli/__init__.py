"""The `warmslot` command. Each subcommand imports what it needs when it runs, so that all start quickly."""

from collections.abc import Callable
from typing import Annotated

import typer

from warmslot.cli import (
    cache,
    chat,
    describe,
    forget,
    importing,
    launch,
    machine,
    models,
    plugins,
    server,
    service,
    serving,
    status,
    template,
    usage,
)
from warmslot.cli.common import ServingCommand, reporting

app = typer.Typer(
    help="An OpenAI endpoint for llama.cpp that keeps conversations warm.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

COMMANDS: list[Callable[..., None]] = [
    serving.check,
    chat.chat,
    status.status,
    usage.usage,
    forget.forget,
    machine.doctor,
    machine.bench,
    machine.tune,
    template.template,
    describe.describe,
    plugins.plugins,
    plugins.schema,
]

app.command(cls=ServingCommand)(reporting(serving.serve))
for command in COMMANDS:
    app.command()(reporting(command))
app.command("import")(reporting(importing.import_file))
app.add_typer(models.app, name="models")
app.command(cls=launch.Command)(reporting(launch.launch))
app.add_typer(cache.app, name="cache")
app.add_typer(server.app, name="server")
app.add_typer(service.app, name="service")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"warmslot {version('warmslot')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
