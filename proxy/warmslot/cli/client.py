"""Asking a running Warmslot."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmslot.errors import RequestError, SetupError

if TYPE_CHECKING:
    from warmslot.config.schema import Config
    from warmslot.llamacpp.client import Client

KEY_VARIABLE = "WARMSLOT_API_KEY"

UrlOption = Annotated[str | None, typer.Option(help="Where Warmslot listens, if not as configured.")]


class NotRunningError(SetupError):
    pass


class RefusedError(SetupError):
    def __init__(self, message: str, status: int, code: str | None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def base_url(settings: "Config", url: str | None) -> str:
    given = url or settings.listen.url
    return (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")


def key_of(settings: "Config", *, prefers_admin: bool) -> str | None:
    entries = sorted(settings.chat_keys, key=lambda entry: entry.admin != prefers_admin)
    return os.environ.get(KEY_VARIABLE) or next((entry.key for entry in entries), None)


def get(settings: "Config", url: str | None, path: str, key: str | None = None, seconds: float | None = 10) -> Any:
    import asyncio

    async def ask() -> Any:
        async with connected(settings, url, key) as client, asyncio.timeout(seconds):
            return await client.get(path)

    return asyncio.run(ask())


def is_loading(settings: "Config", url: str | None) -> bool:
    """Any other trouble is for a later request to report."""
    try:
        get(settings, url, "/health")
    except RefusedError as error:
        return error.code == "loading"
    return False


@contextlib.asynccontextmanager
async def connected(settings: "Config", url: str | None, key: str | None = None) -> AsyncIterator["Client"]:
    from warmslot.llamacpp.client import Client
    from warmslot.llamacpp.errors import UpstreamError

    base = base_url(settings, url)
    client = Client(base, key or key_of(settings, prefers_admin=True))
    try:
        yield client
    except UpstreamError as error:
        hint = f" Set {KEY_VARIABLE}, or pass --config." if error.status in (401, 403) else ""
        raise RefusedError(f"{base} answered {error.status}: {error.message}{hint}", error.status, error.code) from None
    except (RequestError, TimeoutError):
        raise NotRunningError(f"No Warmslot answers at {base}. Name another with --url or --config.") from None
    finally:
        await client.close()
