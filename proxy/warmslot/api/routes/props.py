"""What clients may see of a server itself."""

from warmslot.api.call import HttpCall
from warmslot.api.routes.admin import local_model
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.launch.running import RunningServers
from warmslot.llamacpp.flags import UserFlags
from warmslot.models.deployment import Deployment
from warmslot.plugin import JSON, Rights, Route
from warmslot.prompts.media import PUBLIC_MARKER
from warmslot.slots.backend import LocalBackend

# Listed one by one, so that a field which a later build adds can't leak a path.
_SHOWN = (
    "modalities", "chat_template", "chat_template_tool_use", "chat_template_caps", "bos_token", "eos_token",
    "build_info", "model_ftype", "ui", "ui_settings", "webui", "webui_settings",
)  # fmt: skip


async def _props(call: HttpCall) -> JSON:
    """Clients poll this, so it neither wakes a model that has run before, nor keeps one awake."""
    engine = call.engine
    config = engine.setup.config
    name = call.http.query.get("model")
    is_router = not name and bool(config.models_dir or len(config.models) > 1)
    role = await _role(engine) if is_router else {}
    if is_router and engine.ready and not engine.deployments:
        return role
    deployment = engine.find(name)
    launch = deployment.last_launch
    if launch or (is_router and not deployment.config.is_remote):
        props = _describe(deployment, launch, deployment.card.context) | {"is_sleeping": not deployment.local}
    elif call.http.query.get("autoload") in ("false", "0") and not deployment.config.is_remote:
        raise RequestError("The model is not loaded.", code="not_loaded")
    else:
        props = await _loaded_props(deployment, call)
    return role | props


async def _role(engine: Engine) -> JSON:
    config = engine.setup.config
    role = {"role": "router", "max_instances": config.max_loaded_models or 0, "models_autoload": True}
    return role | {"build_info": await engine.resources.host.build(config.llama_server)}


async def _loaded_props(deployment: Deployment, call: HttpCall) -> JSON:
    async with call.engine.using(deployment.name) as backend:
        if isinstance(backend, LocalBackend):
            return _describe(deployment, backend.launched, backend.model.context)
        props = _describe(deployment, None, backend.model.context)
        return props | {"chat_template": backend.model.template} if backend.model.template else props


def _describe(deployment: Deployment, launch: RunningServers | None, context: int | None) -> JSON:
    card = deployment.card
    own = launch.servers[0].props if launch else {}
    settings = own.get("default_generation_settings", {"params": {}})
    props = {name: own[name] for name in _SHOWN if name in own} | {
        "default_generation_settings": settings | {"n_ctx": context or 0},
        "model_alias": card.name,
        "model_path": card.files[0].name if card.files else card.name,
        "media_marker": PUBLIC_MARKER,
        "endpoint_slots": not deployment.config.is_remote and UserFlags.parse(deployment.config.args).shows_slots,
        "endpoint_metrics": True,
        "endpoint_props": False,
        "cors_proxy_enabled": False,
        "is_sleeping": False,
    }
    if launch:
        props["total_slots"] = own["total_slots"] * len(launch.servers)
    # The server's own may be our wrapper around it.
    if template := launch.template if launch else card.metadata.get("tokenizer.chat_template"):
        props["chat_template"] = template
    return props


async def _slots(call: HttpCall) -> list[JSON]:
    """From the scheduler, since the server's own list has users' text in it."""
    deployment = local_model(call.engine, call.http.query.get("model"))
    if not UserFlags.parse(deployment.config.args).shows_slots:
        raise RequestError("This model's slots are not shown, as it has --no-slots.", status=501, code="not_supported")
    busy = [False] * deployment.slots
    if deployment.local:
        slots = (slot for replica in deployment.local.slots.scheduler.replicas for slot in replica.slots)
        busy = [bool(slot.grant and slot.grant.is_running) for slot in slots]
    if call.http.query.get("fail_on_no_slot") and all(busy):
        raise RequestError("No slot is free.", status=503, code="overloaded", retry_after=1)
    context = deployment.card.context
    return [{"id": number, "n_ctx": context, "is_processing": is_busy} for number, is_busy in enumerate(busy)]


ROUTES = [Route("GET", "/props", _props), Route("GET", "/slots", _slots, Rights.MONITOR)]
