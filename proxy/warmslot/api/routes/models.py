"""The list of models, in a form that OpenAI's, Anthropic's and llama.cpp's clients can all read."""

import datetime

from aiohttp import web

from warmslot.api.streaming import json_response
from warmslot.engine.core import Engine
from warmslot.engine.deployment import Deployment
from warmslot.plugin import JSON

_MODALITIES = {"vision": "image", "audio": "audio", "video": "video"}


class ModelList:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        self.routes = [
            web.get("/v1/models", self._list),
            web.get("/models", self._list),
            web.get("/v1/models/{name:.+}", self._one),
        ]

    async def _list(self, _http: web.Request) -> web.Response:
        """An alias is listed too, since many clients offer only what is listed. They take the first by default."""
        default = self._engine.setup.config.default_model
        deployments = self._engine.deployments.values()
        models = [self._describe(name, one) for one in deployments for name in (one.name, *one.card.aliases)]
        models.sort(key=lambda model: model["id"] != default)
        return json_response({"object": "list", "data": models, "has_more": False})

    async def _one(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        deployment = self._engine.find(name)
        return json_response(self._describe(name if name in deployment.card.aliases else deployment.name, deployment))

    def _describe(self, name: str, deployment: Deployment) -> JSON:
        card = deployment.card
        context = card.context
        lengths = {"context_length": context, "max_model_len": context, "meta": {"n_ctx": context}}
        return {
            "id": name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "warmslot",
            "root": card.name,
            "aliases": card.aliases,
            **(lengths if context else {}),
            "architecture": {
                "input_modalities": _input_modalities(deployment),
                "output_modalities": ["text"],
            },
            # Anthropic's names.
            "type": "model",
            "display_name": name,
            "created_at": self._started,
            "lifecycle": "active",
            "max_input_tokens": context,
        }


def _input_modalities(deployment: Deployment) -> list[str]:
    """Only a running server can tell what a projector takes. Until then it is taken to see."""
    props = deployment.servers[0].props if deployment.servers else {}
    taken = props.get("modalities") or {"vision": deployment.card.vision}
    return ["text", *(name for theirs, name in _MODALITIES.items() if taken.get(theirs))]
