"""`warmslot serve` and `warmslot check`."""

from pathlib import Path
from typing import Annotated

import typer

from warmslot.cli.common import (
    ConfigOption,
    ContextOption,
    FlagsArgument,
    ListenOption,
    ModelOption,
    PresetOption,
    server_flags,
)
from warmslot.errors import SetupError
from warmslot.observability import logs
from warmslot.platform import event_loop


def serve(
    config: ConfigOption = None,
    model: ModelOption = None,
    listen: ListenOption = None,
    preset: PresetOption = None,
    context: ContextOption = None,
    flags: FlagsArgument = None,
) -> None:
    """Serve models in the foreground. With no options, fetch and serve a small chat model."""
    from warmslot.config_loader import ConfigSource
    from warmslot.service import Service

    source = ConfigSource(config, model, listen, preset=preset, context=context, flags=server_flags(flags))
    setup = source.load()
    logs.configure(setup.config.log_format)
    event_loop.run(Service(source, setup).run_until_signalled())


def check(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The same as --config.")] = None,
    config: ConfigOption = None,
) -> None:
    """Check a configuration, its plugins, its models' files and its flags. No model is loaded."""
    from warmslot.cli.checking import checked
    from warmslot.config_loader import ConfigSource

    path = file or config
    if not path:
        raise SetupError("Name the file to check: warmslot check FILE")
    setup = checked(ConfigSource(path))
    for note in setup.notes:
        typer.echo(note, err=True)
    typer.echo(f"The configuration is valid. It listens on {setup.config.listen}.")
    for name, model in setup.config.models.items():
        plugins = ", ".join(plugin.name for plugin in setup.plugins[name]) or "none"
        place = model.model or ", ".join(model.urls) or "found through Kubernetes"
        typer.echo(f"  {name}: {place} (plugins: {plugins})")
