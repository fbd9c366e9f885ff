"""What the subcommands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, ParamSpec

import typer

from warmslot.errors import SetupError
from warmslot.observability import logs
from warmslot.platform import require_support

P = ParamSpec("P")

ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE", help="A YAML configuration.")]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", "-m", metavar="REF", help="A GGUF file, a folder of them, or hf:ORG/REPO[:QUANT]."),
]


def reporting(command: Callable[P, None]) -> Callable[P, None]:
    """Log to standard error, and show the operator's mistakes with no traceback."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        logs.configure("text")
        try:
            require_support()
            command(*args, **kwargs)
        except SetupError as error:
            typer.echo(str(error), err=True)
            raise typer.Exit(1) from None

    return run
