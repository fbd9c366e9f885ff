"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import orjson
from aiohttp import web

from warmslot.api.auth import SCOPE
from warmslot.api.body import read_json
from warmslot.api.dialects.base import Dialect, openai_error
from warmslot.api.dialects.messages import Messages, anthropic_error
from warmslot.api.dialects.native import Infill, Native
from warmslot.api.dialects.openai import Chat, TextCompletion
from warmslot.api.dialects.responses import Responses
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.api.dialects.transcriptions import Transcription, naming_the_file, read_form
from warmslot.api.middleware import HEALTH, REQUEST_ID, Middleware
from warmslot.api.routes import embeddings, tokenize, webui
from warmslot.api.routes.admin import Admin
from warmslot.api.routes.control import Controls
from warmslot.api.routes.models import ModelList
from warmslot.api.routes.peer import Peer
from warmslot.api.routes.props import props
from warmslot.api.stops import Answerer
from warmslot.api.streaming import answer, json_response
from warmslot.engine import errands
from warmslot.engine.core import Engine
from warmslot.engine.infill import infill
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Request
from warmslot.validation.chat import check_size
from warmslot.validation.fields import expect, invalid, optional

Reader: TypeAlias = Callable[[JSON, Request], Dialect]
Job: TypeAlias = Callable[[JSON, Request], Awaitable[Any]]

MAX_QUESTIONS = 256


class Api:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        middleware = Middleware(engine, webui.ROUTES, _error_form)
        self.app = web.Application(middlewares=[middleware.guard])
        self.app.on_response_prepare.append(middleware.stamp)
        self.app.add_routes(
            [
                *(web.get(path, self._health) for path in HEALTH),
                *self._posts(),
                web.get("/v1/responses/{id}", self._stored_response),
                web.delete("/v1/responses/{id}", self._delete_response),
                web.get("/props", self._props),
                *ModelList(engine).routes,
                *Admin(engine).routes,
                *Controls(engine).routes,
                *Peer(engine).routes,
                *webui.ChatPage(engine).routes,
            ]
        )

    def _posts(self) -> list[web.RouteDef]:
        engine = self._engine
        dialects: dict[tuple[str, ...], Reader] = {
            ("/v1/chat/completions", "/chat/completions"): Chat,
            ("/v1/completions",): TextCompletion,
            ("/completion", "/completions"): Native,
            ("/v1/responses", "/responses"): self._responses,
            ("/v1/messages",): Messages,
        }
        jobs: dict[tuple[str, ...], Job] = {
            ("/v1/messages/count_tokens",): self._count_message_tokens,
            ("/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"): partial(self._count, Chat),
            ("/v1/responses/input_tokens", "/responses/input_tokens"): partial(self._count, self._responses),
            ("/tokenize",): partial(tokenize.tokenize, engine),
            ("/detokenize",): partial(tokenize.detokenize, engine),
            ("/apply-template",): partial(tokenize.apply_template, engine),
            ("/v1/embeddings",): partial(embeddings.embeddings, engine),
            ("/embeddings", "/embedding"): partial(embeddings.native_embeddings, engine),
            ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"): partial(embeddings.rerank, engine),
            ("/v1/systemone",): self._decide,
        }
        handlers = {paths: partial(self._generate, reader, engine.answer) for paths, reader in dialects.items()}
        handlers["/infill",] = partial(self._generate, Infill, partial(infill, engine))
        handlers["/v1/audio/transcriptions", "/audio/transcriptions"] = partial(self._transcribe, engine.answer)
        handlers |= {paths: partial(self._do, job) for paths, job in jobs.items()}
        return [web.post(path, handler) for paths, handler in handlers.items() for path in paths]

    async def _generate(self, reader: Reader, answerer: Answerer, http: web.Request) -> web.StreamResponse:
        return await answer(http, reader(*await self._read(http)), answerer)

    async def _transcribe(self, answerer: Answerer, http: web.Request) -> web.StreamResponse:
        dialect = Transcription(await read_form(http, self._engine.setup.config.limits.body), _origin(http))
        try:
            if dialect.format == "text" and not dialect.streaming:
                return web.Response(text=(await answerer(dialect.requests[0], None)).content)
            return await answer(http, dialect, answerer)
        except RequestError as error:
            raise naming_the_file(error) from None

    async def _do(self, job: Job, http: web.Request) -> web.StreamResponse:
        return json_response(await job(*await self._read(http)))

    async def _read(self, http: web.Request) -> tuple[JSON, Request]:
        return await read_json(http, self._engine.setup.config.limits.body), _origin(http)

    async def _health(self, _http: web.Request) -> web.Response:
        self._engine.find(None)
        return json_response({"status": "ok"})

    async def _props(self, http: web.Request) -> web.Response:
        async with self._engine.using(http.query.get("model")) as backend:
            return json_response(props(backend))

    async def _count_message_tokens(self, body: JSON, origin: Request) -> JSON:
        return {"input_tokens": await tokenize.count_tokens(self._engine, Messages(body, origin).requests[0])}

    async def _count(self, reader: Reader, body: JSON, origin: Request) -> JSON:
        tokens = await tokenize.count_tokens(self._engine, reader(body, origin).requests[0])
        return {"object": "response.input_tokens", "input_tokens": tokens}

    async def _decide(self, body: JSON, origin: Request) -> Any:
        origin.model = optional(body, "model", str, "")
        if body.get("state") is None:
            raise invalid("state", "is required")
        if not 1 <= len(expect(body.get("questions"), dict, "questions")) <= MAX_QUESTIONS:
            raise invalid("questions", f"must hold from 1 to {MAX_QUESTIONS} questions")
        for name in ("state", "questions"):
            check_size(orjson.dumps(body[name]).decode(), name)
        async with self._engine.running(origin) as (backend, trace):
            decision = await errands.decide(backend, origin.scope, body)
            trace.record.prompt_tokens = decision["usage"]["input_tokens"]
        return decision | {"model": origin.model}

    def _responses(self, body: JSON, origin: Request) -> Responses:
        return Responses(body, origin, self._store(origin.scope))

    async def _stored_response(self, http: web.Request) -> web.Response:
        return json_response(self._store(http[SCOPE]).get(http.match_info["id"]))

    async def _delete_response(self, http: web.Request) -> web.Response:
        self._store(http[SCOPE]).delete(identity := http.match_info["id"])
        return json_response({"id": identity, "object": "response", "deleted": True})

    def _store(self, scope: str) -> ResponseStore:
        config = self._engine.setup.config
        return ResponseStore(self._engine.resources.database, scope, config.cache.plugins, config.limits.body)


def _origin(http: web.Request) -> Request:
    return Request(body={}, scope=http[SCOPE], id=http[REQUEST_ID], headers=http.headers)


def _error_form(http: web.Request) -> Callable[[RequestError], JSON]:
    is_anthropic = http.path.startswith("/v1/messages") or "anthropic-version" in http.headers
    return anthropic_error if is_anthropic else openai_error
