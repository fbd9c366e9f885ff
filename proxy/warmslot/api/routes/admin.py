"""The operator's routes: `/admin`, `/metrics` and `/ui`."""

import itertools
import time
from dataclasses import replace
from importlib import resources

from aiohttp import web

from warmslot.api.body import read_json
from warmslot.api.streaming import json_response
from warmslot.engine.core import Engine
from warmslot.engine.deployment import Deployment
from warmslot.engine.status import status
from warmslot.errors import RequestError
from warmslot.observability.request_log import MAX_RECORDS
from warmslot.plugin import JSON, Record
from warmslot.validation.fields import invalid, optional

MAX_BODY = 4096
_FILES = {"index.html": "text/html", "style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Admin:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.routes = [
            web.get("/admin/status", self._status),
            web.get("/admin/requests", self._requests),
            web.get("/admin/history", self._history),
            web.get("/admin/logs", self._logs),
            web.get("/admin/view", self._view),
            web.post("/admin/load", self._load),
            web.post("/admin/unload", self._unload),
            web.post("/admin/erase", self._erase),
            web.get("/metrics", self._metrics),
            web.get("/ui", _file),
            web.get("/ui/", _to_page),
            web.get("/ui/{name}", _file),
        ]

    async def _status(self, _http: web.Request) -> web.Response:
        return json_response(status(self._engine))

    async def _requests(self, _http: web.Request) -> web.Response:
        return json_response({"data": self._records(MAX_RECORDS)})

    async def _history(self, _http: web.Request) -> web.Response:
        step, points = self._engine.request_log.history.points(time.time())
        return json_response({"step_seconds": step, "data": points})

    async def _logs(self, _http: web.Request) -> web.Response:
        deployments = self._engine.deployments.values()
        return json_response({server.name: list(server.log.lines) for one in deployments for server in one.servers})

    async def _view(self, _http: web.Request) -> web.Response:
        from warmslot.observability import page  # jinja2 is imported only if somebody looks.

        text = page.render(self._engine, self._records(page.REQUESTS))
        return web.Response(text=text, content_type="text/html", headers=_PAGE_HEADERS)

    async def _metrics(self, _http: web.Request) -> web.Response:
        from warmslot.observability import metrics

        return web.Response(body=metrics.exposition(self._engine), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _load(self, http: web.Request) -> web.Response:
        deployment, _ = await self._subject(http)
        async with self._engine.using(deployment.name):
            return json_response({"loaded": deployment.name})

    async def _unload(self, http: web.Request) -> web.Response:
        deployment, _ = await self._subject(http)
        await self._engine.registry.unload(deployment)
        return json_response({"unloaded": deployment.name})

    async def _erase(self, http: web.Request) -> web.Response:
        deployment, body = await self._subject(http)
        if not (runner := deployment.runner):
            raise RequestError("The model is not loaded.", status=409, code="not_loaded")
        replicas = runner.pool.scheduler.replicas
        chosen = {}
        for name, count in (("replica", len(replicas)), ("slot", len(replicas[0].slots))):
            number = optional(body, name, int)
            if number is not None and not 0 <= number < count:
                raise invalid(name, f"must be from 0 to {count - 1}")
            chosen[name] = range(count) if number is None else [number]
        erased = [{"replica": replica, "slot": slot} for replica in chosen["replica"] for slot in chosen["slot"]]
        async with self._engine.using(deployment.name):
            assert deployment.runner
            for place in erased:
                await deployment.runner.pool.erase(place["replica"], place["slot"])
        return json_response({"erased": erased})

    async def _subject(self, http: web.Request) -> tuple[Deployment, JSON]:
        body = await read_json(http, MAX_BODY)
        if (deployment := self._engine.find(optional(body, "model", str))).config.is_remote:
            raise RequestError("The model runs elsewhere. Ask there.", status=409, code="remote_model")
        return deployment, body

    def _records(self, count: int) -> list[Record]:
        records = list(itertools.islice(reversed(self._engine.request_log.recent), count))
        if self._engine.setup.config.log_prompts:
            return records
        # The setting may have been on when they were made.
        return [replace(one, miss=replace(one.miss, texts=None)) if one.miss else one for one in records]


async def _file(http: web.Request) -> web.Response:
    if (name := http.match_info.get("name", "index.html")) not in _FILES:
        raise web.HTTPNotFound
    text = resources.files("warmslot.observability").joinpath("ui", name).read_text("utf-8")
    return web.Response(text=text, content_type=_FILES[name], headers=_PAGE_HEADERS)


async def _to_page(_http: web.Request) -> web.Response:
    raise web.HTTPFound("../ui")
