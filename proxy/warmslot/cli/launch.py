"""`warmslot launch`."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlencode, urlsplit

import typer
from typer.core import TyperCommand

from warmslot import checksums
from warmslot.cli import client
from warmslot.cli.agent_server import AgentServer
from warmslot.cli.agents import AGENTS, Target
from warmslot.cli.common import ConfigOption
from warmslot.config.reference import is_model_file, is_on_hub
from warmslot.errors import SetupError
from warmslot.platform import foreground

if TYPE_CHECKING:
    from warmslot.config.schema import Config
    from warmslot.config_loader import ConfigSource

POLL_SECONDS = 0.1
ADVISED_CONTEXT = 32768
_OPTIONS = ("--model", "--context", "--url", "--config")


class Command(TyperCommand):
    """Agents have options with the same names as ours, so ours end soon after the agent's name."""

    allow_interspersed_args = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = 0
        while at < len(args) and args[at].startswith("-"):
            at += 1 if "=" in args[at] else 2
        ours, theirs = _parted(args[at + 1 :])
        return super().parse_args(ctx, [*args[:at], *ours, *args[at : at + 1], *theirs])


def _parted(args: list[str]) -> tuple[list[str], list[str]]:
    """Ours are the long options that come first, and a `--model` anywhere that names a model's file."""
    ours: list[str] = []
    theirs: list[str] = []
    while args and args[0] != "--":
        name, equals, value = args[0].partition("=")
        value = value if equals else "".join(args[1:2])
        is_setting = name == "--config" and "=" in value  # Codex's.
        is_file = name == "--model" and is_model_file(value)
        is_ours = name in _OPTIONS and (is_file or not (theirs or is_setting))
        count = 2 if is_ours and not equals else 1
        (ours if is_ours else theirs).extend(args[:count])
        args = args[count:]
    return ours, theirs + args


def launch(
    agent: Annotated[str, typer.Argument(help=f"One of {', '.join(AGENTS)}.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to the agent.")] = None,
    config: ConfigOption = None,
    url: client.UrlOption = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", metavar="REF", help="A GGUF file, hf:ORG/REPO[:QUANT], or a served model's name."
        ),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Tokens for one conversation, if Warmslot is started.")
    ] = None,
) -> None:
    """Run a coding agent. Warmslot is started for it, unless one that serves the model is running."""
    from warmslot.config_loader import ConfigSource

    if agent not in AGENTS:
        raise SetupError(f"`{agent}` is not one of {', '.join(AGENTS)}.")
    program = shutil.which(agent)
    if not program:
        raise SetupError(f"`{agent}` is not on the PATH. Install it with `npm install -g {AGENTS[agent].package}`.")
    if context:
        _check_context(agent, context)
    given = args[1:] if args and args[0] == "--" else args or []
    source = ConfigSource(config and config.absolute(), context=context)
    with _serving(source, url, model) as (target, is_kept):
        _check_context(agent, target.context)
        options, env = AGENTS[agent].configure(replace(target, args=given))
        command = [program, *options, *given]
        env = os.environ | env | {client.KEY_VARIABLE: target.key}
        try:
            if is_kept:
                raise typer.Exit(foreground.run(command, env))
            os.execve(program, command, env)
        except OSError as error:
            raise SetupError(f"{program} could not be started: {error.strerror}.") from None


def _check_context(agent: str, context: int) -> None:
    needed = AGENTS[agent].first_prompt
    if context <= needed:
        raise SetupError(
            f"The first prompt of `{agent}` has about {needed:,} tokens, and the context is {context:,}. Start Warmslot"
            f" with `--context {ADVISED_CONTEXT}` or more, and with a model that was trained for as many."
        )


@contextlib.contextmanager
def _serving(source: "ConfigSource", url: str | None, model: str | None) -> Iterator[tuple[Target, bool]]:
    """What the agent is to use, and whether it runs only while this process does."""
    settings = source.load().config
    base = client.base_url(settings, url)
    model = model and settings.own_name(model)
    reference = _reference(model) if model and model not in settings.models else None
    with contextlib.ExitStack() as stack:
        server = _kept_at(base, stack)
        try:
            _wait_until_ready(settings, base, server)
            server = server or _kept_at(base, stack)  # Another `launch` may have started it meanwhile.
            target = _target(settings, base, model, reference)
        except SetupError as error:
            _check_startable(error, has_file=bool(reference), has_config=bool(source.path), has_url=bool(url))
            stack.close()
            is_configured = any(entry.model == reference for entry in settings.models.values())
            source = replace(source, model=None if is_configured else reference, listen=url and urlsplit(base).netloc)
            server = _start(source, stack)
            target = _target(settings, server.url, model, reference)
            typer.echo(f"Warmslot's status page is {server.url}/ui, and its log is {server.log}.", err=True)
        if source.context not in (None, target.context):
            typer.echo(f"The Warmslot at {target.url} has a context of {target.context:,} tokens.", err=True)
        yield target, server is not None


def _kept_at(url: str, stack: contextlib.ExitStack) -> AgentServer | None:
    server = AgentServer.at(url)
    if not server:
        return None
    stack.enter_context(server.kept())
    return server if server.is_running else None


def _check_startable(error: SetupError, *, has_file: bool, has_config: bool, has_url: bool) -> None:
    """Raises the error that the address gave, unless starting a Warmslot is the answer to it."""
    is_vacant = isinstance(error, client.NotRunningError)
    is_locked = isinstance(error, client.RefusedError) and error.status in (401, 403)
    if has_url:
        if not (is_vacant and has_file):
            raise error
    elif is_vacant:
        if not (has_file or has_config):
            raise SetupError(f"{error} To start one, give a model's file: --model FILE.") from None
    elif is_locked or not has_file:
        raise error


def _reference(model: str) -> str | None:
    """None for what can only be a name."""
    if is_on_hub(model):
        return model
    path = os.path.abspath(os.path.expanduser(model))  # noqa: PTH100, PTH111
    return path if model.endswith(".gguf") or os.path.isfile(path) else None  # noqa: PTH113


def _start(source: "ConfigSource", stack: contextlib.ExitStack) -> AgentServer:
    """It listens as configured, or on any free port if something else does."""
    from warmslot.platform.sockets import free_port

    settings = source.load().config
    server = AgentServer.of(source)
    stack.enter_context(server.kept())
    address = settings.listen
    if not source.listen:
        address = address._replace(port=free_port(*address) or free_port(address.host, 0) or address.port)
    server.start(replace(source, listen=str(address)), address.url)
    _wait_until_ready(settings, server.url, server)
    return server


def _wait_until_ready(settings: "Config", base: str, server: AgentServer | None) -> None:
    """Meanwhile the log of a server of ours is shown, as it may be downloading a model."""
    shown = 0
    while True:
        is_running = bool(server and server.is_running)
        log = server.log.read_text(errors="replace") if server else ""
        try:
            if not client.is_loading(settings, base):
                return
        except client.NotRunningError:
            if not server:
                raise
        typer.echo(log[shown:], err=True, nl=False)
        shown = len(log)
        if server and not is_running:
            raise client.NotRunningError("Warmslot has stopped.")
        time.sleep(POLL_SECONDS)


def _target(settings: "Config", base: str, name: str | None, reference: str | None) -> Target:
    key = client.key_of(settings, prefers_admin=False) or "none"  # The commands that an agent runs can read it.
    cards = {card["id"]: card for card in client.get(settings, base, "/v1/models", key).get("data", ())}
    if reference and Path(reference).is_file():
        cards = {one: card for one, card in cards.items() if one != name or "source_id" in card}  # Not a bare server's.
    if reference and name not in cards:
        wanted = {checksums.of_reference(reference), checksums.of_reference(str(Path(reference).resolve()))}
        name = next((one for one, card in cards.items() if card.get("source_id") in wanted), name)
    name = name or next(iter(cards), "")
    if name not in cards:
        raise SetupError(f"{base} has no model `{name}`. It has: {', '.join(cards) or 'none'}.")
    context = cards[name].get("context_length")
    if not context:
        typer.echo(f"Loading {name} to learn its context size.", err=True)
        props = client.get(settings, base, f"/props?{urlencode({'model': name})}", key, seconds=None)
        context = props["default_generation_settings"]["n_ctx"]
    modalities = cards[name].get("architecture", {}).get("input_modalities", ())
    return Target(url=base, key=key, model=name, context=context, vision="image" in modalities)
