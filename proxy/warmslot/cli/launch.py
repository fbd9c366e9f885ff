"""`warmslot launch`."""

import os
import shutil
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

import typer

from warmslot.cli import client
from warmslot.cli.agents import AGENTS, Target
from warmslot.cli.common import ConfigOption
from warmslot.errors import SetupError

if TYPE_CHECKING:
    from warmslot.config.schema import Config

PASSES_ARGUMENTS = {"allow_interspersed_args": False}
"""Agents have options with the same names as ours, so all that follows the agent's name is the agent's."""


def launch(
    agent: Annotated[str, typer.Argument(help=f"One of {', '.join(AGENTS)}.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed to the agent.")] = None,
    config: ConfigOption = None,
    url: client.UrlOption = None,
    model: Annotated[str | None, typer.Option("--model", "-m", metavar="NAME", help="If not the default.")] = None,
) -> None:
    """Start a coding agent on a running Warmslot. The key is WARMSLOT_API_KEY, or a key of --config."""
    from warmslot.config_loader import ConfigSource

    if agent not in AGENTS:
        raise SetupError(f"`{agent}` is not one of {', '.join(AGENTS)}.")
    program = shutil.which(agent)
    if not program:
        raise SetupError(f"`{agent}` is not on the PATH. Install it with `npm install -g {AGENTS[agent].package}`.")
    settings = ConfigSource(config).load().config
    target = _target(settings, client.base_url(settings, url), model)
    options, env = AGENTS[agent].configure(target)
    given = args[1:] if args and args[0] == "--" else args or []
    try:
        os.execve(program, [program, *options, *given], os.environ | env | {client.KEY_VARIABLE: target.key})
    except OSError as error:
        raise SetupError(f"{program} could not be started: {error.strerror}.") from None


def _key(settings: "Config") -> str:
    """The commands that an agent runs can read its key, so an admin's is the last choice."""
    keys = [(False, entry) if isinstance(entry, str) else (entry.admin, entry.key) for entry in settings.api_keys]
    return min(keys, key=lambda pair: pair[0])[1] if keys else "none"


def _target(settings: "Config", base: str, name: str | None) -> Target:
    key = os.environ.get(client.KEY_VARIABLE) or _key(settings)
    cards = {card["id"]: card for card in client.get(settings, base, "/v1/models", key)["data"]}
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
