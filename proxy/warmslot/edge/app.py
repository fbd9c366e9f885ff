"""The routes."""

import functools
import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from warmslot.edge.access import Access
from warmslot.edge.admin import Admin
from warmslot.edge.answering import answer, as_request_error, error_response, json_response
from warmslot.edge.body import read_json
from warmslot.edge.dialects.base import Dialect, openai_error
from warmslot.edge.dialects.native import Native
from warmslot.edge.dialects.openai import Chat, TextCompletion
from warmslot.engine.fleet import Fleet
from warmslot.errors import RequestError
from warmslot.plugin import Request

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/chat/completions": Chat,
    "/v1/completions": TextCompletion,
    "/completion": Native,
    "/completions": Native,
}
SCOPE = web.RequestKey("scope", str)
PUBLIC = ("/health", "/v1/health")


class Edge:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._access = Access(fleet.setup.config.api_keys)
        self._started = int(time.time())
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes(
            [
                *(web.get(path, self._health) for path in PUBLIC),
                *(web.get(path, self._models) for path in ("/v1/models", "/models")),
                *(web.post(path, functools.partial(self._generate, form)) for path, form in DIALECTS.items()),
                *Admin(fleet).routes,
            ]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in PUBLIC:
                request[SCOPE] = self._access.scope_of(request)
            return await handler(request)
        except web.HTTPError as error:
            refusal = RequestError(f"{error.reason}: {request.method} {request.path[:100]}", status=error.status)
            return error_response(refusal, openai_error)
        except Exception as error:
            return error_response(as_request_error(error), openai_error)

    async def _generate(self, form: type[Dialect], http: web.Request) -> web.StreamResponse:
        body = await read_json(http, self._fleet.setup.config.limits.body)
        origin = Request(body={}, scope=http[SCOPE], id=secrets.token_hex(8), headers=http.headers)
        return await answer(http, form(body, origin), self._fleet)

    async def _health(self, _http: web.Request) -> web.Response:
        self._fleet.find(None)
        return json_response({"status": "ok"})

    async def _models(self, _http: web.Request) -> web.Response:
        models = [
            {"id": name, "object": "model", "created": self._started, "owned_by": "warmslot"}
            for name in self._fleet.deployments
        ]
        return json_response({"object": "list", "data": models})
