"""The `warmslot` command. Each subcommand imports what it needs when it runs, so that all start quickly."""

from collections.abc import Callable

import typer

from warmslot.cli import cache, describe, machine, plugins, server, serving, status, template
from warmslot.cli.common import reporting

app = typer.Typer(
    help="An OpenAI endpoint for llama.cpp that keeps conversations warm.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

COMMANDS: list[Callable[..., None]] = [
    serving.serve,
    serving.check,
    status.status,
    machine.doctor,
    machine.tune,
    template.template,
    describe.describe,
    plugins.plugins,
    plugins.schema,
]

for command in COMMANDS:
    app.command()(reporting(command))
app.add_typer(cache.app, name="cache")
app.add_typer(server.app, name="server")
