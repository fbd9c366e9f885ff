"""`warmslot import`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from warmslot.errors import SetupError


def import_file(
    file: Annotated[Path, typer.Argument(help="llama-swap's config.yaml, or a router's presets.")],
    models_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The router's --models-dir.")] = None,
    llama_server: Annotated[Path | None, typer.Option(metavar="FILE", help="The binary that presets are for.")] = None,
) -> None:
    """Print another program's configuration as Warmslot's, and list what could not be carried over."""
    import asyncio

    from warmslot.config.document import Document, read_text
    from warmslot.config.importing import is_llama_swap, is_presets, llama_swap, presets
    from warmslot.llamacpp.options import Options
    from warmslot.provision import find_llama_server

    binary = llama_server and llama_server.absolute()
    ask_binary = functools.cache(lambda: asyncio.run(Options.of(find_llama_server(binary))))
    text = read_text(file)
    if is_presets(text) or file.suffix.lower() == ".ini":
        draft = presets.convert(file, text, ask_binary())
    elif is_llama_swap((document := Document.parse(file, text, is_ours=False)).data):
        draft = llama_swap.convert(document, ask_binary)
    else:
        raise SetupError(f"{file} is neither a configuration of llama-swap nor the presets of llama-server's router.")
    if binary:
        draft.shared["llama_server"] = str(binary)
    if models_dir:
        draft.shared["models_dir"] = str(models_dir.absolute())
    elif "models_dir" not in draft.shared:
        draft.shared.pop("folder_defaults", None)
        for name in [name for name, entry in draft.models.items() if not {"model", "urls"} & set(entry)]:
            del draft.models[name]
            draft.left_out.append(f"{name}: the whole model, since it names no file. Import it with --models-dir.")
    report = "".join(f"\n  {' '.join(note.split())}" for note in draft.left_out)
    if not (draft.models or "models_dir" in draft.shared):
        raise SetupError(f"{file} has no model that Warmslot can serve.{report}")
    typer.echo(draft.as_yaml(), nl=False)
    if report:
        typer.echo(f"Not carried over:{report}", err=True)
