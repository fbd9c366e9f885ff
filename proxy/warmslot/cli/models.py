"""`warmslot models`."""

from pathlib import Path
from typing import Annotated

import typer

from warmslot.cli.common import ConfigOption, reporting
from warmslot.config.reference import PREFIX, HubReference, parse_reference

app = typer.Typer(help="List, download and remove models.", no_args_is_help=True)

Reference = Annotated[str, typer.Argument(metavar="REF", help="hf:ORG/REPO[:QUANT]")]


@app.command("list")
@reporting
def list_models(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="List this folder's models instead.")] = None,
    config: ConfigOption = None,
) -> None:
    """List the models that Warmslot has downloaded, or those of a folder or a configuration."""
    from warmslot.config_loader import ConfigSource
    from warmslot.provision import downloads, gguf_files

    if not (folder or config):
        rows = [
            (f"{one.reference}{' (projector)' * (one.role != 'model')}", one.read()) for one in downloads.receipts()
        ]
        _show({name: files for name, files in rows if files}, "`warmslot models pull hf:ORG/REPO` downloads one.")
        return
    setup = ConfigSource(config, str(folder) if folder else None).load()
    for note in setup.notes:
        typer.echo(note, err=True)
    paths = {name: Path(model.model or "") for name, model in setup.config.models.items()}
    _show({name: [path.parent / part for part in gguf_files.parts(path.name)] for name, path in paths.items()}, "")


@app.command()
@reporting
def pull(reference: Reference) -> None:
    """Download a model and its projector from Hugging Face, converting them if need be."""
    from warmslot.provision import fetch_model

    parsed = _parse(reference)
    files = fetch_model(str(parsed))
    typer.echo(f"{parsed} is at {files.model}. To serve it: warmslot serve --model {parsed}")


@app.command()
@reporting
def remove(reference: Reference) -> None:
    """Delete a downloaded model, or with no QUANT all of its repository's. Files that others fetched stay."""
    from rich.filesize import decimal

    from warmslot.provision import downloads

    parsed = _parse(reference)
    freed, left = downloads.remove(parsed)
    typer.echo(f"Removed {parsed}, which freed {decimal(freed)}.")
    for file in left:
        typer.echo(f"{file} stays: Warmslot has no record of having fetched it.")


def _parse(text: str) -> HubReference:
    return parse_reference(PREFIX + text.removeprefix(PREFIX))


def _show(models: dict[str, list[Path]], advice: str) -> None:
    from rich.filesize import decimal

    width = max(map(len, models), default=0)
    for name, parts in models.items():
        files = [part for part in parts if part.is_file()]
        size = sum(file.stat().st_size for file in files)
        typer.echo(f"{name:<{width}}  {decimal(size):>9}  {files[0]}" if files else name)
    if not models:
        typer.echo(f"There are no models. {advice}".strip())
