"""What the subcommands share."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, ParamSpec

import typer

from warmslot.errors import SetupError

P = ParamSpec("P")

ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE", help="A YAML configuration.")]
ModelOption = Annotated[
    str | None, typer.Option("--model", "-m", metavar="REF", help="A GGUF file, or hf:ORG/REPO[:QUANT].")
]


def reporting(command: Callable[P, None]) -> Callable[P, None]:
    """Log to standard error, and show the operator's mistakes with no traceback."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter("%(asctime)s %(label)s%(message)s", "%H:%M:%S"))
        logging.basicConfig(handlers=[handler], force=True)
        for name in ("warmslot", "warmslot_plugins"):
            logging.getLogger(name).setLevel(logging.INFO)
        try:
            command(*args, **kwargs)
        except SetupError as error:
            typer.echo(str(error), err=True)
            raise typer.Exit(1) from None

    return run


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.label = "" if record.levelno == logging.INFO else f"{record.levelname}: "
        return super().format(record)
