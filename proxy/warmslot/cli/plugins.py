"""`warmslot plugins` and `warmslot schema`."""

import contextlib
import json

import typer

from warmslot.cli.common import ConfigOption


def plugins(config: ConfigOption = None) -> None:
    """List each model's plugins in the order in which they run, with their hooks and settings."""
    from warmslot.config.mistakes import ANY_MODEL
    from warmslot.config_loader import ConfigSource
    from warmslot.plugin import Hooks
    from warmslot.plugin_manager.discovery import hooks_of, installed_plugins

    setup = ConfigSource(config, model=None if config else ANY_MODEL).load()
    hooks = [name for name in vars(Hooks) if not name.startswith("_")]
    for model, chosen in setup.plugins.items():
        typer.echo(f"{model}:" if config else "With no configuration:")
        for number, plugin in enumerate(chosen, 1):
            typer.echo(f"  {number}. {plugin.name} ({plugin.origin})")
            typer.echo(f"     hooks: {', '.join(name for name in hooks if name in hooks_of(plugin.plugin_class))}")
            for key, value in plugin.settings.model_dump(mode="json").items():
                typer.echo(f"     {key}: {json.dumps(value, ensure_ascii=False)}")
    used = {plugin.name for chosen in setup.plugins.values() for plugin in chosen}
    if unused := installed_plugins().keys() - used:
        typer.echo(f"Installed, and off until named under `plugins`: {', '.join(sorted(unused))}")


def schema(config: ConfigOption = None) -> None:
    """Print the configuration's JSON Schema, with the plugins that are installed or that --config names."""
    from warmslot.cli.json_schema import json_schema
    from warmslot.config_loader import ConfigSource
    from warmslot.plugin_manager.discovery import find_plugin, installed_plugins
    from warmslot_plugins import BUILT_IN

    known = dict(BUILT_IN)
    for name in installed_plugins():
        with contextlib.suppress(LookupError):  # `warmslot check` reports a broken one, if it is used.
            known[name], _ = find_plugin(name, None)
    for chosen in ConfigSource(config).load().plugins.values():
        known |= {plugin.name: plugin.plugin_class for plugin in chosen}
    typer.echo(json.dumps(json_schema(known), indent=2))
