"""`warmslot chat`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from warmslot.cli import client
from warmslot.cli.common import ConfigOption
from warmslot.errors import SetupError
from warmslot.observability.units import count, counted, share
from warmslot.platform import enable_line_editing

if TYPE_CHECKING:
    from warmslot.config.schema import Config
    from warmslot.plugin import JSON, Reply

HELP = "Ctrl-C stops a reply, /clear starts again, and Ctrl-D or /bye leaves."
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    model: Annotated[str | None, typer.Option("--model", "-m", metavar="NAME", help="If not the default.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="For each reply.")] = None,
    config: ConfigOption = None,
    url: client.UrlOption = None,
) -> None:
    """Talk to a running Warmslot, and see what each turn reused.

    The key is WARMSLOT_API_KEY, or one of --config.
    """
    from warmslot.config_loader import ConfigSource

    settings = ConfigSource(config).load().config
    client.get(settings, url, "/v1/models")  # A wrong address or key is told before anything is typed.
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    for line in _lines():
        if line == "/clear":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            reply = _ask(settings, url, {"model": model, "messages": asked, "max_tokens": max_tokens})
        except SetupError as error:
            if not sys.stdin.isatty():
                raise
            typer.echo(str(error), err=True)
        else:
            history = [*asked, reply.message]
            typer.secho(_summary(reply), dim=True, err=True)


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        enable_line_editing()
        typer.secho(HELP, dim=True, err=True)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (line := input("\n> " if is_terminal else "").strip().removeprefix("\ufeff")) != "/bye":
            if line:
                yield line.encode(errors="replace").decode()


def _ask(settings: "Config", url: str | None, body: "JSON") -> "Reply":
    """Prints the reply as it comes."""
    import asyncio

    from warmslot.pipeline.accumulator import DeltaAccumulator

    parts = DeltaAccumulator(chat=True)
    is_reasoning = False

    def show(event: "JSON") -> bool:
        nonlocal is_reasoning
        if usage := event.get("usage"):
            parts.reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        if delta := parts.read(event):
            parts.add(delta)
            # What a model writes must not steer the terminal.
            reasoning, content = (_CONTROL.sub("", text) for text in (delta.reasoning, delta.content))
            if aside := reasoning + "\n" * bool(is_reasoning and content):
                typer.secho(aside, dim=True, nl=False, err=True)
            typer.echo(content, nl=False)
            is_reasoning = bool(reasoning or is_reasoning) and not content
        return False

    async def stream() -> None:
        async with client.connected(settings, url) as server:
            await server.stream("/v1/chat/completions", body | _STREAMED, show)

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(stream())
    typer.echo()
    return parts.close()


def _summary(reply: "Reply") -> str:
    if not reply.prompt_tokens:
        return "[stopped]"
    reused = reply.cached_tokens
    prompt = reply.prompt_tokens
    return (
        f"[reused {count(reused)} of {counted(prompt, 'prompt token')} ({share(reused, prompt)}), "
        f"evaluated {count(prompt - reused)}, generated {count(reply.generated_tokens)}"
        f"{', cut short' if reply.finish_reason == 'length' else ''}]"
    )
