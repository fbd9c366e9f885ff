"""`warmslot template`."""

import logging
from typing import Annotated

import typer

from warmslot.cli.common import ConfigOption
from warmslot.platform import event_loop

Target = Annotated[
    str, typer.Argument(metavar="MODEL|FILE", help="A GGUF file, hf:ORG/REPO, a model of --config, or a Jinja file.")
]


def template(target: Target, config: ConfigOption = None) -> None:
    """Show how a chat template breaks prefixes, and where the server renders it otherwise than transformers."""
    from warmslot.cli.template_check.check import check_template
    from warmslot.cli.template_check.report import report
    from warmslot.cli.template_check.source import read_template
    from warmslot.config_loader import ConfigSource
    from warmslot.provision import find_llama_server

    setup = ConfigSource(config).load()
    source = read_template(target, setup)
    llama_server = find_llama_server(setup.config.llama_server)
    logging.disable(logging.WARNING)  # Warnings would be about the stand-in model.
    typer.echo("Holding short conversations through the template, on a tiny stand-in model...", err=True)
    for line in report(event_loop.run(check_template(source, llama_server))):
        typer.echo(line)
