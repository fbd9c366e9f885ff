"""What clients may see of a server itself."""

from warmslot.api.call import HttpCall
from warmslot.plugin import JSON, Route
from warmslot.prompts.media import PUBLIC_MARKER
from warmslot.slots.backend import LocalBackend

# Listed one by one, so that a field which a later build adds can't leak a path.
_SHOWN = (
    "modalities", "chat_template", "chat_template_tool_use", "chat_template_caps", "bos_token", "eos_token",
    "build_info", "model_ftype", "ui", "ui_settings", "webui", "webui_settings",
)  # fmt: skip
_OFF = ("endpoint_slots", "endpoint_props", "endpoint_metrics", "is_sleeping", "cors_proxy_enabled")


async def _props(call: HttpCall) -> JSON:
    async with call.engine.using(call.http.query.get("model")) as backend:
        model = backend.model
        servers = backend.launched.servers if isinstance(backend, LocalBackend) else []
    own = servers[0].props if servers else {}
    settings = own.get("default_generation_settings", {"params": {}})
    props = {name: own[name] for name in _SHOWN if name in own} | dict.fromkeys(_OFF, False)
    props |= {
        "default_generation_settings": settings | {"n_ctx": model.context},
        "model_alias": model.name,
        "model_path": model.name,
        "media_marker": PUBLIC_MARKER,
    }
    if servers:
        props["total_slots"] = own["total_slots"] * len(servers)
    if model.template:
        props["chat_template"] = model.template
    return props


ROUTES = [Route("GET", "/props", _props)]
