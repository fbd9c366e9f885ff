"""Asking a running Warmslot."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmslot.errors import SetupError

if TYPE_CHECKING:
    from warmslot.config.schema import Config

KEY_VARIABLE = "WARMSLOT_API_KEY"

UrlOption = Annotated[str | None, typer.Option(help="Where Warmslot listens, if not as configured.")]


class NotRunningError(SetupError):
    pass


def get(settings: "Config", url: str | None, path: str) -> Any:
    """The key is that of the environment, or else an admin's from `settings`."""
    import asyncio

    from warmslot.config.access import KeyEntry
    from warmslot.errors import RequestError
    from warmslot.llamacpp.client import Client
    from warmslot.llamacpp.errors import UpstreamError

    admins = [entry.key for entry in settings.api_keys if isinstance(entry, KeyEntry) and entry.admin]
    plain = [entry for entry in settings.api_keys if isinstance(entry, str)]
    key = os.environ.get(KEY_VARIABLE) or next(iter(admins + plain), None)
    given = url or settings.listen.url
    base = (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")

    async def ask() -> Any:
        client = Client(base, key)
        try:
            return await asyncio.wait_for(client.get(path), 10)
        finally:
            await client.close()

    try:
        return asyncio.run(ask())
    except UpstreamError as error:
        hint = f" Set {KEY_VARIABLE}, or pass --config." if error.status in (401, 403) else ""
        raise SetupError(f"{base} answered {error.status}: {error.message}{hint}") from None
    except (RequestError, TimeoutError):
        raise NotRunningError(f"No Warmslot answers at {base}. Name another with --url or --config.") from None
