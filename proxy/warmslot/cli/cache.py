"""`warmslot cache`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from warmslot import paths
from warmslot.cli.common import ConfigOption, reporting
from warmslot.errors import SetupError

app = typer.Typer(help="List or clear the snapshots and remembered replies on disk.", invoke_without_command=True)

NameOption = Annotated[str | None, typer.Option("--model", metavar="NAME", help="Only this model's.")]


@app.callback()
def _list_by_default(context: typer.Context, config: ConfigOption = None) -> None:
    context.obj = config
    if not context.invoked_subcommand:
        list_snapshots(context)


@app.command("list")
@reporting
def list_snapshots(context: typer.Context, config: ConfigOption = None, model: NameOption = None) -> None:
    """List the snapshots, most recently used first. With no --config, those of warmslot-server too."""
    for state in _state_folders(config or context.obj):
        _list(state, model)


@app.command()
@reporting
def clear(context: typer.Context, config: ConfigOption = None, model: NameOption = None) -> None:
    """Remove the snapshots, the stored responses, and all that plugins have stored. Warmslot must not be running."""
    from warmslot.llamacpp.runtime_folder import remove_leftovers

    remove_leftovers()  # They hold the snapshots that were in memory.
    removed = sum(_clear(state, model) for state in _state_folders(config or context.obj))
    typer.echo(f"Removed {removed} snapshots, and the remembered replies.")


def _list(state: Path, model: str | None) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Table

    from warmslot.cache.folder import SnapshotFolder

    recipes = SnapshotFolder(state).read()
    snapshots = [snapshot for snapshot in reversed(recipes) if model in (None, snapshot.model)]
    blocks = {block for snapshot in snapshots for block in recipes[snapshot].blocks}
    table = Table("Snapshot", "Model", "Scope", "Tokens", "Size", "Last used", box=None)
    for snapshot in snapshots:
        scope = snapshot.content.owner[:8] or "-"
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() - (time.monotonic() - snapshot.used)))
        table.add_row(
            snapshot.name[:8], snapshot.model, scope, str(snapshot.content.tokens), decimal(snapshot.size), used
        )
    if snapshots:
        Console(markup=False).print(table)
    typer.echo(f"{len(snapshots)} snapshots, {decimal(sum(block.size for block in blocks))}, in {state}")


def _clear(state: Path, model: str | None) -> int:
    import contextlib
    import shutil
    import sqlite3

    from warmslot.cache.folder import SnapshotFolder
    from warmslot.cache.transfer import RATES_FOLDER
    from warmslot.llamacpp import capabilities
    from warmslot.models.resources import locked
    from warmslot.plugin_manager.database import Database
    from warmslot.provision import digests

    with locked(state):
        try:
            removed = SnapshotFolder(state).clear(model)
            with contextlib.closing(Database(state, limit=sys.maxsize)) as database:
                if not database.folder:
                    raise OSError("the remembered replies can't be opened")
                database.clear(model)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"{state} was not cleared: {error}") from None
        for folder in (capabilities.FOLDER, digests.FOLDER, RATES_FOLDER):
            shutil.rmtree(state / folder, ignore_errors=True)
    return removed


def _state_folders(config: Path | None) -> list[Path]:
    from warmslot.config_loader import ConfigSource
    from warmslot.models.resources import state_folder

    instances = [] if config else sorted(paths.instances().glob("*/*/"))
    return [state_folder(ConfigSource(config).load().config), *instances]
