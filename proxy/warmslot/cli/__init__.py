"""The `warmslot` command. Each subcommand imports what it needs when it runs, so that all start quickly."""

import typer

from warmslot.cli import cache, serving, template
from warmslot.cli.common import reporting

app = typer.Typer(
    help="An OpenAI endpoint for llama.cpp that keeps conversations warm.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in (serving.serve, serving.check, template.template):
    app.command()(reporting(command))
app.add_typer(cache.app, name="cache")
