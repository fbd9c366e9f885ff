"""The list of models, in a form that OpenAI's, Anthropic's and llama.cpp's clients can all read."""

import datetime
from typing import Any

from warmslot.api.call import HttpCall
from warmslot.models.deployment import Deployment
from warmslot.plugin import JSON, Route

_MODALITIES = {"vision": "image", "audio": "audio", "video": "video"}
_STARTED = datetime.datetime.now(datetime.UTC).replace(microsecond=0)


async def _list(call: HttpCall) -> Any:
    """An alias is listed too, since many clients offer only what is listed. They take the first by default."""
    default = call.engine.setup.config.default_model
    deployments = call.engine.deployments.values()
    models = [_describe(name, one) for one in deployments for name in (one.name, *one.card.aliases)]
    models.sort(key=lambda model: model["id"] != default)
    return {"object": "list", "data": models, "has_more": False}


async def _one(call: HttpCall) -> Any:
    name = call.params["name"]
    deployment = call.engine.find(name)
    return _describe(name if name in deployment.card.aliases else deployment.name, deployment)


def _describe(name: str, deployment: Deployment) -> JSON:
    card = deployment.card
    context = card.context
    lengths = {"context_length": context, "max_model_len": context, "meta": {"n_ctx": context}}
    return {
        "id": name,
        "object": "model",
        "created": int(_STARTED.timestamp()),
        "owned_by": "warmslot",
        "root": card.name,
        "aliases": card.aliases,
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


def _input_modalities(deployment: Deployment) -> list[str]:
    """Only a running server can tell what a projector takes. Until then it is taken to see."""
    props = deployment.servers[0].props if deployment.servers else {}
    taken = props.get("modalities") or {"vision": deployment.card.vision}
    return ["text", *(name for theirs, name in _MODALITIES.items() if taken.get(theirs))]


ROUTES = [Route("GET", "/v1/models", _list), Route("GET", "/models", _list), Route("GET", "/v1/models/{name:.+}", _one)]
