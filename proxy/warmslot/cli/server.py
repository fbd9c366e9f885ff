"""`warmslot server`."""

from typing import Annotated

import typer

from warmslot.cli.common import reporting

app = typer.Typer(help="Choose the build of llama-server that Warmslot runs.", no_args_is_help=True)


@app.command()
@reporting
def install(
    build: Annotated[
        str | None, typer.Option(metavar="TAG", help="bNNNN, vX.Y.Z or latest. The default is the tested build.")
    ] = None,
    backend: Annotated[str, typer.Option(metavar="NAME", help="auto, cuda, rocm, vulkan, metal or cpu.")] = "auto",
) -> None:
    """Download a release of llama.cpp, try it, and use it from now on."""
    from warmslot.provision import built_llama_server, install_llama_server

    typer.echo(f"Installed {install_llama_server(build, backend)}")
    if built := built_llama_server():
        typer.echo(f"It is not in use: {built} comes first. Remove that file to use this one.")
    else:
        typer.echo("Models use it from their next load, unless the configuration sets `llama_server`.")
