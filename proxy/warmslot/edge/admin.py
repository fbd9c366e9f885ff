"""The routes under `/admin`."""

from aiohttp import web

from warmslot.edge.answering import json_response
from warmslot.edge.body import invalid, optional, read_json
from warmslot.engine.fleet import Fleet
from warmslot.engine.status import status
from warmslot.errors import RequestError

MAX_BODY = 4096


class Admin:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.routes = [
            web.get("/admin/status", self._status),
            web.get("/admin/requests", self._requests),
            web.post("/admin/erase", self._erase),
        ]

    async def _status(self, _http: web.Request) -> web.Response:
        return json_response(status(self._fleet))

    async def _requests(self, _http: web.Request) -> web.Response:
        return json_response({"data": list(reversed(self._fleet.journal.recent))})

    async def _erase(self, http: web.Request) -> web.Response:
        body = await read_json(http, MAX_BODY)
        if not (runner := self._fleet.find(optional(body, "model", str)).runner):
            raise RequestError("The model is not loaded.", status=409, code="not_loaded")
        replicas = runner.pool.scheduler.replicas
        chosen = {}
        for name, count in (("replica", len(replicas)), ("slot", len(replicas[0].slots))):
            number = optional(body, name, int)
            if number is not None and not 0 <= number < count:
                raise invalid(name, f"must be from 0 to {count - 1}")
            chosen[name] = range(count) if number is None else [number]
        erased = [{"replica": replica, "slot": slot} for replica in chosen["replica"] for slot in chosen["slot"]]
        for place in erased:
            await runner.pool.erase(place["replica"], place["slot"])
        return json_response({"erased": erased})
