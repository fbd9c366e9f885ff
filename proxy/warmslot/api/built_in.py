"""Warmslot's own routes and dialects, registered as a plugin's are."""

import functools
from collections.abc import Callable

from warmslot.api.call import HttpCall
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.native import Infill, Native
from warmslot.api.dialects.openai import Chat, TextCompletion
from warmslot.api.dialects.responses import Compact, Responses, stored
from warmslot.api.dialects.responses.store import MAX_CONFIDENTIAL_BYTES, ResponseStore
from warmslot.api.dialects.transcriptions import Transcription
from warmslot.api.routes import (
    admin,
    control,
    embeddings,
    forget,
    models,
    page,
    peer,
    props,
    router,
    tokenize,
    usage,
    webui,
)
from warmslot.api.uploads import UPLOAD
from warmslot.engine.core import Engine
from warmslot.plugin import JSON, Call, Dialect, Plugin, Rights, Route, ScopedCache, hook

_ROUTE_MODULES = (admin, control, embeddings, forget, models, router, page, peer, props, tokenize, usage, webui)


class BuiltInRoutes(Plugin):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._confidential = ScopedCache[tuple[str, str], bytes](MAX_CONFIDENTIAL_BYTES, len)
        engine.forgetter.stores.caches.append(self._confidential)
        self._responses = functools.partial(Responses, self._store, self._sampling_defaults)

    @hook
    def register_dialects(self) -> dict[str, Callable[[], Dialect]]:
        dialects: dict[tuple[str, ...], Callable[[], Dialect]] = {
            ("/v1/chat/completions", "/chat/completions"): Chat,
            ("/v1/completions",): TextCompletion,
            ("/completion", "/completions"): Native,
            ("/infill",): Infill,
            ("/v1/responses", "/responses"): self._responses,
            ("/v1/responses/compact", "/responses/compact"): functools.partial(Compact, self._store),
            ("/v1/messages",): Messages,
            ("/v1/audio/transcriptions", "/audio/transcriptions"): self._transcription,
        }
        return {path: make for paths, make in dialects.items() for path in paths}

    @hook
    def register_routes(self) -> list[Route]:
        counted: dict[str, Callable[[], Dialect]] = {"/chat/completions": Chat, "/responses": self._responses}
        return [
            *(Route("GET", path, self._health, Rights.NONE) for path in ("/health", "/v1/health")),
            Route("GET", "/v1/responses/{id}", lambda call: stored.retrieve(self._store(call), call)),
            Route("GET", "/v1/responses/{id}/input_items", lambda call: stored.input_items(self._store(call), call)),
            Route("DELETE", "/v1/responses/{id}", self._delete_response),
            *(
                Route("POST", f"{version}{path}/input_tokens", functools.partial(tokenize.input_tokens, make))
                for path, make in counted.items()
                for version in ("/v1", "")
            ),
            *(route for module in _ROUTE_MODULES for route in module.ROUTES),
        ]

    async def _health(self, _call: HttpCall) -> JSON:
        self._engine.check_health()
        return {"status": "ok"}

    async def _delete_response(self, call: HttpCall) -> JSON:
        await self._store(call).delete(call.params["id"], self._engine.forget_messages)
        return {"id": call.params["id"], "object": "response", "deleted": True}

    def _transcription(self) -> Transcription:
        return Transcription(self._engine.setup.config.limits.body)

    def _sampling_defaults(self, model: str) -> JSON:
        deployment = self._engine.deployments.get(model)
        props = deployment.servers[0].props if deployment and deployment.servers else {}
        return dict(props.get("default_generation_settings", {}).get("params", {}))

    def _store(self, call: Call) -> ResponseStore:
        config = self._engine.setup.config
        database = self._engine.resources.database
        hold = call.http[UPLOAD].hold
        return ResponseStore(database, call.scope, config.cache.plugins, config.limits.body, self._confidential, hold)
