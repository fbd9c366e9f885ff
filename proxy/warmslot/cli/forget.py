"""`warmslot forget`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmslot.cli import client
from warmslot.cli.common import ConfigOption
from warmslot.errors import RequestError, SetupError

if TYPE_CHECKING:
    from warmslot.config_loader import ResolvedConfig


def forget(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A key's name, or KEY_NAME/PERSON.")],
    config: ConfigOption = None,
    url: client.UrlOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print what /admin/forget answers.")] = False,
) -> None:
    """Remove all that Warmslot and its workers hold of a key or a person. Warmslot need not be running."""
    import asyncio
    import json

    from warmslot.config_loader import ConfigSource
    from warmslot.engine.forgetting.report import describe

    report = asyncio.run(_forget(name, ConfigSource(config).load(), url))
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(describe(report)))


async def _forget(name: str, setup: "ResolvedConfig", url: str | None) -> Any:
    """The state folder's lock tells whether it runs. Whatever answers at its address may be another Warmslot."""
    from warmslot.models.resources import is_state_free

    if not url and setup.config.cache.uses_disk and is_state_free(setup.config):
        return await _forget_in_place(name, setup)
    try:
        async with client.connected(setup.config, url) as running:
            return await running.post("/admin/forget", {"name": name})
    except client.NotRunningError:
        if url or setup.config.cache.uses_disk:
            raise
    return await _forget_in_place(name, setup)  # It has no folder, but may have workers and plugins.


async def _forget_in_place(name: str, setup: "ResolvedConfig") -> Any:
    """With the configured plugins and workers, but no model."""
    from warmslot.api.app import Api
    from warmslot.api.routes.forget import forget_name
    from warmslot.engine.core import Engine
    from warmslot.models.resources import open_resources

    async with open_resources(setup) as resources:
        engine = Engine(setup, resources)
        Api(engine)  # It tells the engine the keys' names.
        try:
            await engine.open(setup)
            return await forget_name(engine, name)
        except RequestError as error:
            raise SetupError(error.message) from None
        finally:
            await engine.stop()
