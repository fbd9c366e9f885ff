"""The routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import orjson
from aiohttp import web

from warmslot.edge import page, texts, vectors
from warmslot.edge.access import SCOPE
from warmslot.edge.admin import Admin
from warmslot.edge.answering import answer, json_response
from warmslot.edge.body import expect, invalid, optional, read_json
from warmslot.edge.catalogue import Catalogue
from warmslot.edge.dialects.base import Dialect, openai_error
from warmslot.edge.dialects.messages import Messages, anthropic_error
from warmslot.edge.dialects.native import Infill, Native
from warmslot.edge.dialects.openai import Chat, TextCompletion
from warmslot.edge.dialects.responses import Responses
from warmslot.edge.dialects.responses.store import ResponseStore
from warmslot.edge.dialects.transcriptions import Transcription, naming_the_file, read_form
from warmslot.edge.gate import HEALTH, REQUEST_ID, Gate
from warmslot.edge.peers import Peers
from warmslot.edge.steering import Steering
from warmslot.edge.stops import Answerer
from warmslot.edge.validation import check_size
from warmslot.engine import errands
from warmslot.engine.fleet import Fleet
from warmslot.engine.frontage import props
from warmslot.engine.infill import infill
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Request

Reader: TypeAlias = Callable[[JSON, Request], Dialect]
Job: TypeAlias = Callable[[JSON, Request], Awaitable[Any]]

MAX_QUESTIONS = 256


class Edge:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        gate = Gate(fleet, page.ROUTES, _error_form)
        self.app = web.Application(middlewares=[gate.guard])
        self.app.on_response_prepare.append(gate.stamp)
        self.app.add_routes(
            [
                *(web.get(path, self._health) for path in HEALTH),
                *self._posts(),
                web.get("/v1/responses/{id}", self._stored_response),
                web.delete("/v1/responses/{id}", self._delete_response),
                web.get("/props", self._props),
                *Catalogue(fleet).routes,
                *Admin(fleet).routes,
                *Steering(fleet).routes,
                *Peers(fleet).routes,
                *page.ChatPage(fleet).routes,
            ]
        )

    def _posts(self) -> list[web.RouteDef]:
        fleet = self._fleet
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
            ("/tokenize",): partial(texts.tokenize, fleet),
            ("/detokenize",): partial(texts.detokenize, fleet),
            ("/apply-template",): partial(texts.apply_template, fleet),
            ("/v1/embeddings",): partial(vectors.embeddings, fleet),
            ("/embeddings", "/embedding"): partial(vectors.native_embeddings, fleet),
            ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"): partial(vectors.rerank, fleet),
            ("/v1/systemone",): self._decide,
        }
        handlers = {paths: partial(self._generate, reader, fleet.answer) for paths, reader in dialects.items()}
        handlers["/infill",] = partial(self._generate, Infill, partial(infill, fleet))
        handlers["/v1/audio/transcriptions", "/audio/transcriptions"] = partial(self._transcribe, fleet.answer)
        handlers |= {paths: partial(self._do, job) for paths, job in jobs.items()}
        return [web.post(path, handler) for paths, handler in handlers.items() for path in paths]

    async def _generate(self, reader: Reader, answerer: Answerer, http: web.Request) -> web.StreamResponse:
        return await answer(http, reader(*await self._read(http)), answerer)

    async def _transcribe(self, answerer: Answerer, http: web.Request) -> web.StreamResponse:
        dialect = Transcription(await read_form(http, self._fleet.setup.config.limits.body), _origin(http))
        try:
            if dialect.format == "text" and not dialect.streaming:
                return web.Response(text=(await answerer(dialect.requests[0], None)).content)
            return await answer(http, dialect, answerer)
        except RequestError as error:
            raise naming_the_file(error) from None

    async def _do(self, job: Job, http: web.Request) -> web.StreamResponse:
        return json_response(await job(*await self._read(http)))

    async def _read(self, http: web.Request) -> tuple[JSON, Request]:
        return await read_json(http, self._fleet.setup.config.limits.body), _origin(http)

    async def _health(self, _http: web.Request) -> web.Response:
        self._fleet.find(None)
        return json_response({"status": "ok"})

    async def _props(self, http: web.Request) -> web.Response:
        async with self._fleet.using(http.query.get("model")) as backend:
            return json_response(props(backend))

    async def _count_message_tokens(self, body: JSON, origin: Request) -> JSON:
        return {"input_tokens": await texts.count_tokens(self._fleet, Messages(body, origin).requests[0])}

    async def _count(self, reader: Reader, body: JSON, origin: Request) -> JSON:
        tokens = await texts.count_tokens(self._fleet, reader(body, origin).requests[0])
        return {"object": "response.input_tokens", "input_tokens": tokens}

    async def _decide(self, body: JSON, origin: Request) -> Any:
        origin.model = optional(body, "model", str, "")
        if body.get("state") is None:
            raise invalid("state", "is required")
        if not 1 <= len(expect(body.get("questions"), dict, "questions")) <= MAX_QUESTIONS:
            raise invalid("questions", f"must hold from 1 to {MAX_QUESTIONS} questions")
        for name in ("state", "questions"):
            check_size(orjson.dumps(body[name]).decode(), name)
        async with self._fleet.running(origin) as (backend, trace):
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
        config = self._fleet.setup.config
        return ResponseStore(self._fleet.resources.database, scope, config.cache.plugins, config.limits.body)


def _origin(http: web.Request) -> Request:
    return Request(body={}, scope=http[SCOPE], id=http[REQUEST_ID], headers=http.headers)


def _error_form(http: web.Request) -> Callable[[RequestError], JSON]:
    is_anthropic = http.path.startswith("/v1/messages") or "anthropic-version" in http.headers
    return anthropic_error if is_anthropic else openai_error
