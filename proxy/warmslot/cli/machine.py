"""`warmslot doctor` and `warmslot tune`."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from warmslot.cli.common import ConfigOption, ModelOption
from warmslot.errors import SetupError


def doctor(config: ConfigOption = None, model: ModelOption = None) -> None:
    """Show the binary, devices and features, and load each model in turn to see what it can use."""
    import uvloop

    from warmslot.cli.diagnosis import Doctor
    from warmslot.config_loader import ConfigSource

    examiner = Doctor(ConfigSource(config, model).load())
    logging.getLogger("warmslot.engine").setLevel(logging.ERROR)  # The report says it all.

    async def show() -> None:
        async for line in examiner.report():
            typer.echo(line)

    uvloop.run(show())
    if examiner.failures:
        raise typer.Exit(1)


def tune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, hf:ORG/REPO, or a model of --config.")],
    config: ConfigOption = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, max=2**20, metavar="N", help="The length of your usual prompt.")
    ] = 512,
    reply_tokens: Annotated[
        int, typer.Option(min=1, max=2**16, metavar="N", help="The length of your usual reply.")
    ] = 32,
    image: Annotated[Path | None, typer.Option(metavar="FILE", help="A usual image, for a vision model.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="Requests timed for each setting.")] = 3,
) -> None:
    """Find the fastest threads, flash attention and batch sizes, and print the YAML to paste."""
    import uvloop
    import yaml

    from warmslot.cli.tuning.bench import Bench, sample_image, untuned, words
    from warmslot.cli.tuning.search import candidates, search
    from warmslot.config_loader import ConfigSource
    from warmslot.llamacpp.devices import usable_cores
    from warmslot.provision import find_llama_server
    from warmslot.provision.weights import Weights

    name, setup = model, ConfigSource(config).load()
    if name not in setup.config.models:
        setup = ConfigSource(config, model).load()
        name = list(setup.config.models)[-1]
    if not (chosen := setup.config.models[name]).model:
        raise SetupError(f"`{name}` runs elsewhere. Tune it there.")
    weights = Weights.fetch(chosen.model, chosen.mmproj)
    if image and not weights.mmproj:
        raise SetupError(f"`{name}` has no projector, so it can't be given an image.")
    bench = Bench(
        binary=find_llama_server(chosen.llama_server or setup.config.llama_server),
        weights=weights,
        config=chosen,
        folder=setup.folder,
        prompt_tokens=prompt_tokens,
        reply_tokens=reply_tokens,
        image=sample_image(image) if weights.mmproj else None,
        repeats=repeats,
        report=lambda choice, result: typer.echo(f"{' '.join(words(choice)) or 'defaults'}: {result}", err=True),
    )
    options = candidates(prompt_tokens, usable_cores(), os.cpu_count() or 1)
    if not (verdict := uvloop.run(search(options, bench.measure))):
        raise SetupError("The model does not run with the defaults, so there is nothing to compare.")

    job = f"{prompt_tokens} prompt tokens{', an image' * bool(bench.image)} and {reply_tokens} reply tokens"
    gain = f"{verdict.seconds:.3f} s with these, {verdict.default_seconds / verdict.seconds:.2f} times as fast"
    typer.echo(f"# {job}: {verdict.default_seconds:.3f} s with the defaults")
    typer.echo(f"# {gain if verdict.choice else 'No setting was clearly faster.'}")
    entry = {"model": chosen.model, "args": [*untuned(chosen.args), *words(verdict.choice)]}
    typer.echo(yaml.safe_dump({"models": {name: entry}}, default_flow_style=None, sort_keys=False, width=200), nl=False)
