"""The list of models, in a form that OpenAI's, Anthropic's and llama.cpp's clients can all read."""

import datetime

from aiohttp import web

from warmslot.edge.answering import json_response
from warmslot.engine.fleet import Fleet
from warmslot.plugin import JSON, ModelCard


class Catalogue:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        self.routes = [
            web.get("/v1/models", self._list),
            web.get("/models", self._list),
            web.get("/v1/models/{name:.+}", self._one),
        ]

    async def _list(self, _http: web.Request) -> web.Response:
        """An alias is listed too, since many clients offer only what is listed. They take the first by default."""
        default = self._fleet.setup.config.default_model
        cards = [deployment.card for deployment in self._fleet.deployments.values()]
        models = [self._describe(name, card) for card in cards for name in (card.name, *card.aliases)]
        models.sort(key=lambda model: model["id"] != default)
        return json_response({"object": "list", "data": models, "has_more": False})

    async def _one(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        card = self._fleet.find(name).card
        return json_response(self._describe(name if name in card.aliases else card.name, card))

    def _describe(self, name: str, card: ModelCard) -> JSON:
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
                "input_modalities": ["text", "image"] if card.vision else ["text"],
                "output_modalities": ["text"],
            },
            # Anthropic's names.
            "type": "model",
            "display_name": name,
            "created_at": self._started,
            "lifecycle": "active",
            "max_input_tokens": context,
        }
