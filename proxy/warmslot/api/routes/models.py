"""The list of models, in a form that OpenAI's, Anthropic's and llama.cpp's clients can all read."""

import datetime
from typing import Any

from warmslot import checksums
from warmslot.api.call import HttpCall
from warmslot.api.routes.router import status_of
from warmslot.llamacpp.flags import value_of
from warmslot.models.deployment import Deployment
from warmslot.plugin import JSON, Route

_MODALITIES = {"vision": "image", "audio": "audio", "video": "video"}
_STARTED = datetime.datetime.now(datetime.UTC).replace(microsecond=0)


async def _list(call: HttpCall) -> Any:
    """An alias is listed too, since many clients offer only what is listed. They take the first by default."""
    default = call.engine.setup.config.default_model
    deployments = call.engine.deployments.values()
    models = [_describe(name, one, call) for one in deployments for name in (one.name, *one.card.aliases)]
    models.sort(key=lambda model: model["id"] != default)
    return {"object": "list", "data": models, "has_more": False, "models": list(map(_in_brief, models))}


async def _one(call: HttpCall) -> Any:
    name = call.params["name"]
    deployment = call.engine.find(name)
    return _describe(name if name in deployment.card.aliases else deployment.name, deployment, call)


def _describe(name: str, deployment: Deployment, call: HttpCall) -> JSON:
    card = deployment.card
    context = card.context
    meta = deployment.meta if deployment.last_launch else {}
    lengths = {"context_length": context, "max_model_len": context, "meta": meta | {"n_ctx": context}}
    tags = (value_of(deployment.config.args, "--tags") or "").split(",")
    return {
        "id": name,
        "object": "model",
        "created": int(_STARTED.timestamp()),
        "owned_by": "llamacpp",  # Programs such as llama-swap know the server by it.
        "root": card.name,
        "source_id": deployment.config.model and checksums.of_reference(deployment.config.model),
        "aliases": card.aliases,
        "tags": sorted({tag.strip() for tag in tags} - {""}),
        "status": status_of(deployment, call.engine),
        **(lengths if context else {}),
        "architecture": {
            "input_modalities": _input_modalities(deployment),
            "output_modalities": card.outputs,
        },
        # Anthropic's names.
        "type": "model",
        "display_name": name,
        "created_at": _STARTED,
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _in_brief(model: JSON) -> JSON:
    """llama-server lists each model again in Ollama's form, with little but these filled in."""
    takes_media = len(model["architecture"]["input_modalities"]) > 1
    capabilities = ["completion", "multimodal"] if takes_media else ["completion"]
    details = {"format": "gguf"}
    return {
        "name": model["id"],
        "model": model["id"],
        "type": "model",
        "capabilities": capabilities,
        "details": details,
    }


def _input_modalities(deployment: Deployment) -> list[str]:
    """Only a server can tell what a projector takes. Until one has run, it is taken to see."""
    launch = deployment.last_launch
    props = launch.servers[0].props if launch else {}
    taken = props.get("modalities") or {"vision": deployment.card.vision}
    return ["text", *(name for theirs, name in _MODALITIES.items() if taken.get(theirs))]


ROUTES = [
    Route("GET", "/v1/models", _list),
    Route("GET", "/models", _list),
    Route("GET", "/v1/models/{name:.+}", _one),
]
