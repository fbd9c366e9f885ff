"""What clients may see of a server itself: its properties and its chat page."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp

from warmslot.backends.local.backend import LocalBackend
from warmslot.engine.registry import Backend
from warmslot.llamacpp.errors import ServerLostError
from warmslot.plugin import JSON
from warmslot.prompts.media import PUBLIC_MARKER

# Listed one by one, so that a field which a later build adds can't leak a path.
_SHOWN = (
    "modalities", "chat_template", "chat_template_tool_use", "chat_template_caps", "bos_token", "eos_token",
    "build_info", "model_ftype", "ui", "ui_settings", "webui", "webui_settings",
)  # fmt: skip
_OFF = ("endpoint_slots", "endpoint_props", "endpoint_metrics", "is_sleeping", "cors_proxy_enabled")


def props(backend: Backend) -> JSON:
    model = backend.model
    servers = backend.launched.servers if isinstance(backend, LocalBackend) else []
    own = servers[0].props if servers else {}
    return {
        "default_generation_settings": own.get("default_generation_settings", {"params": {}})
        | {"n_ctx": model.context},
        **({"total_slots": own["total_slots"] * len(servers)} if servers else {}),
        "model_alias": model.name,
        "model_path": model.name,
        "media_marker": PUBLIC_MARKER,
        **{name: own[name] for name in _SHOWN if name in own},
        **({"chat_template": model.template} if model.template else {}),
        **dict.fromkeys(_OFF, False),
    }


@contextlib.asynccontextmanager
async def page_file(runner: LocalBackend, path: str, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
    """Asked for without the server's key, so that only what it serves to anyone can come back."""
    server = await runner.pool.live_server()
    connector = aiohttp.UnixConnector(str(server.socket), force_close=True)
    async with aiohttp.ClientSession(connector=connector, auto_decompress=False) as session:
        try:
            response = await session.get(f"http://localhost{path}", headers=headers, allow_redirects=False)
        except (aiohttp.ClientError, OSError) as error:
            raise ServerLostError(type(error).__name__) from error
        async with response:
            yield response
