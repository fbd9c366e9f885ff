"""The routes of llama-server's router mode. They act only on models that the configuration serves."""

import asyncio
import contextlib

from aiohttp import web

from warmslot.api.call import HttpCall
from warmslot.api.dialects.base import event
from warmslot.api.streaming import MAX_UNREAD_SECONDS, STREAM_HEADERS
from warmslot.engine.core import Engine
from warmslot.models.deployment import Deployment
from warmslot.plugin import JSON, Rights, Route, Typed

WATCH_SECONDS = 0.2


class Named(Typed):
    model: str


def status_of(deployment: Deployment, engine: Engine) -> JSON:
    state = engine.registry.state(deployment)
    if state == "loading":
        return {"value": "loading"}
    if state == "unloaded" and deployment.admitted:  # It waits for its files, or for room.
        return {"value": "loading" if deployment.is_prepared else "downloading"}
    if state != "unloading" and deployment.outage:
        return {"value": "unloaded", "failed": True, "exit_code": 1}
    return {"value": "unloaded" if state == "unloaded" else "loaded"}


async def _named(call: HttpCall) -> Deployment:
    name = Named.read(await call.json()).model
    call.engine.find(name)  # It refuses while Warmslot starts or stops.
    call.promise_json()
    return call.engine.registry.named(name, exactly=True)


async def _download(call: HttpCall) -> JSON:
    await call.engine.prepare(await _named(call))
    return {"success": True}


async def _load(call: HttpCall) -> JSON:
    deployment = await _named(call)
    await call.load(deployment.name)
    return {"success": True}


async def _unload(call: HttpCall) -> JSON:
    deployment = await _named(call)
    await call.post("/admin/unload", {"model": deployment.name})
    return {"success": True}


async def _events(call: HttpCall) -> web.StreamResponse:
    """llama-server's chat page waits for these after a load. It subscribes just before, so all are sent at first."""
    engine = call.engine
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **STREAM_HEADERS})
    await response.prepare(call.http)
    names = _statuses(engine).keys()
    told: dict[str, JSON] = {}
    with contextlib.suppress(ConnectionError, TimeoutError):
        while engine.ready and call.http.method == "GET":
            statuses = _statuses(engine)
            news = [_change(name, status) for name, status in statuses.items() if status != told.get(name)]
            if statuses.keys() != names:
                news.append({"model": "*", "event": "models_reload"})
            names = statuses.keys()
            told = statuses
            async with asyncio.timeout(MAX_UNREAD_SECONDS):
                await response.write(b"".join(map(event, news)))
            await asyncio.sleep(WATCH_SECONDS)
    return response


def _statuses(engine: Engine) -> dict[str, JSON]:
    deployments = engine.deployments.values()
    return {name: status_of(one, engine) for one in deployments for name in (one.name, *one.config.aliases)}


def _change(name: str, status: JSON) -> JSON:
    data = {"status": status["value"], "exit_code": status.get("exit_code", 0)}
    return {"model": name, "event": "status_change", "data": data}


ROUTES = [
    Route("POST", "/models", _download),
    Route("POST", "/models/load", _load),
    Route("POST", "/models/unload", _unload, Rights.ADMIN),
    Route("GET", "/models/sse", _events),
]
