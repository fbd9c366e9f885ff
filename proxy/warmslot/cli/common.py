"""What the subcommands share."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer
from typer.core import TyperCommand

from warmslot.errors import SetupError
from warmslot.llamacpp.flags import is_flag, normalized
from warmslot.observability import logs
from warmslot.platform import require_support
from warmslot.strict import suggest

P = ParamSpec("P")

ConfigOption = Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE", help="A YAML configuration.")]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", "-m", metavar="REF", help="A GGUF file, a folder of them, or hf:ORG/REPO[:QUANT]."),
]
ListenOption = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="127.0.0.1:8080 unless configured.")]
PresetOption = Annotated[str | None, typer.Option(metavar="NAME", help="`agent`: the settings for coding agents.")]
ContextOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Tokens for one conversation: with --model, or else with each local model."),
]
FlagsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- FLAGS]", help="llama-server's flags, for the same models as --context."),
]


class ServingCommand(TyperCommand):
    """People bring llama-server's flags along, and the parser would take `-ngl` for `-n`, or `-ctk` for `-c tk`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = [name for parameter in self.get_params(ctx) for name in parameter.opts if is_flag(name)]
        ours = list(itertools.takewhile("--".__ne__, args))
        for word, value in itertools.zip_longest(ours, ours[1:], fillvalue=""):
            if word == "-c" and value.isdecimal():
                ctx.fail(f"-c names a configuration file. For the context, write --context {value}.")
            # Narrower than `is_flag`, which would also take `-cmy.yaml`, our option with its value.
            if re.fullmatch(r"--?[a-z][a-z-]*", word) and word not in known:
                ctx.fail(f"No such option: {word}. {suggest(word, known)} llama-server's flags follow --.")
        return super().parse_args(ctx, args)


def server_flags(words: list[str] | None) -> list[str]:
    """With their files' paths made absolute, as a configuration's paths and a service's start from elsewhere."""
    flags = list(normalized(words or ()))
    if flags and not is_flag(flags[0]):
        raise SetupError(f"`{flags[0]}` is not an option. A model follows --model, and llama-server's flags follow --.")
    return [str(Path(word).absolute()) if _is_path(word) else word for word in flags]


def _is_path(word: str) -> bool:
    return ("." in word or "/" in word) and os.path.exists(word)  # noqa: PTH110 (It takes a word of any length.)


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
