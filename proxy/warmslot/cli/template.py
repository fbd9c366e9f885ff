"""`warmslot template`."""

import logging
from typing import Annotated

import typer

from warmslot.cli.common import ConfigOption

Target = Annotated[
    str, typer.Argument(metavar="MODEL|FILE", help="A GGUF file, hf:ORG/REPO, a model of --config, or a Jinja file.")
]


def template(target: Target, config: ConfigOption = None) -> None:
    """Show how a chat template breaks prefixes, and what Warmslot does about each."""
    import uvloop

    from warmslot.config.loading import Source
    from warmslot.provision import find_llama_server
    from warmslot.templates.report import report
    from warmslot.templates.source import read_template
    from warmslot.templates.survey import survey

    setup = Source(config).load()
    source = read_template(target, setup)
    llama_server = find_llama_server(setup.config.llama_server)
    logging.disable(logging.WARNING)  # Warnings would be about the stand-in model.
    typer.echo("Holding short conversations through the template, on a tiny stand-in model...", err=True)
    for line in report(uvloop.run(survey(source, llama_server))):
        typer.echo(line)
