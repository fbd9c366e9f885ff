"""The routes."""

import functools
import time

from aiohttp import web

from warmslot.edge.access import SCOPE
from warmslot.edge.admin import Admin
from warmslot.edge.answering import answer, json_response
from warmslot.edge.body import read_json
from warmslot.edge.dialects.base import Dialect, openai_error
from warmslot.edge.dialects.native import Native
from warmslot.edge.dialects.openai import Chat, TextCompletion
from warmslot.edge.gate import HEALTH, REQUEST_ID, Gate
from warmslot.edge.peers import Peers
from warmslot.engine.fleet import Fleet
from warmslot.plugin import Request

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/chat/completions": Chat,
    "/v1/completions": TextCompletion,
    "/completion": Native,
    "/completions": Native,
}


class Edge:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._started = int(time.time())
        gate = Gate(fleet, (), lambda _: openai_error)
        self.app = web.Application(middlewares=[gate.guard])
        self.app.on_response_prepare.append(gate.stamp)
        self.app.add_routes(
            [
                *(web.get(path, self._health) for path in HEALTH),
                *(web.get(path, self._models) for path in ("/v1/models", "/models")),
                *(web.post(path, functools.partial(self._generate, form)) for path, form in DIALECTS.items()),
                *Admin(fleet).routes,
                *Peers(fleet).routes,
            ]
        )

    async def _generate(self, form: type[Dialect], http: web.Request) -> web.StreamResponse:
        body = await read_json(http, self._fleet.setup.config.limits.body)
        origin = Request(body={}, scope=http[SCOPE], id=http[REQUEST_ID], headers=http.headers)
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
