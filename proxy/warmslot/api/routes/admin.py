"""The operator's routes: `/admin` and `/metrics`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from aiohttp import web
from pydantic import ConfigDict

from warmslot.api.call import HttpCall
from warmslot.engine.core import Engine
from warmslot.engine.status import status
from warmslot.errors import RequestError
from warmslot.models.deployment import Deployment
from warmslot.observability.quoting import without_text
from warmslot.observability.request_log import MAX_RECORDS
from warmslot.observability.server_metrics import Scrape, merged
from warmslot.plugin import JSON, Record, Rights, Route, Typed
from warmslot.slots.backend import LocalBackend
from warmslot.validation.fields import Whole, invalid


class AdminBody(Typed):
    """A field that is ignored could turn an order about one thing into one about all."""

    model_config = ConfigDict(extra="forbid")


class ModelChoice(AdminBody):
    model: str = ""


class SlotChoice(ModelChoice):
    replica: Whole | None = None
    slot: Whole | None = None


async def _status(call: HttpCall) -> JSON:
    return status(call.engine)


async def _requests(call: HttpCall) -> JSON:
    return {"data": newest_records(call.engine, MAX_RECORDS)}


async def _history(call: HttpCall) -> JSON:
    step, points = call.engine.request_log.history.points(time.monotonic())
    return {"step_seconds": step, "data": points}


async def server_logs(call: HttpCall) -> dict[str, list[str]]:
    return {server.name: list(server.log.lines) for one in call.engine.deployments.values() for server in one.servers}


async def _metrics(call: HttpCall) -> web.Response:
    from warmslot.observability import metrics

    body = metrics.exposition(status(call.engine), call.engine.request_log.stats)
    body += await _servers_metrics(call.engine, call.http.query.get("model"))
    return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})


async def _servers_metrics(engine: Engine, model: str | None) -> bytes:
    """With one model and one server they have no labels, as on a bare server."""
    deployments = [engine.find(model)] if model else list(engine.deployments.values())
    scrapes = []
    answers = await asyncio.gather(*(deployment.servers_metrics() for deployment in deployments))
    for deployment, texts in zip(deployments, answers, strict=True):
        waiting = len(deployment.local.slots.scheduler.waiting) if deployment.local else 0
        is_alone = len(deployments) == len(texts) == 1
        for replica, text in enumerate(texts):
            labels = {} if is_alone else {"model": deployment.name, "replica": str(replica)}
            scrapes.append(Scrape(text, labels, 0 if replica else waiting))
    return merged(scrapes)


async def _load(call: HttpCall) -> JSON:
    deployment = local_model(call.engine, ModelChoice.read(await call.json()).model)
    async with call.engine.using(deployment.name):
        return {"loaded": deployment.name}


async def _unload(call: HttpCall) -> JSON:
    deployment = local_model(call.engine, ModelChoice.read(await call.json()).model)
    await call.engine.registry.unload(deployment)
    return {"unloaded": deployment.name}


async def _erase(call: HttpCall) -> JSON:
    named = SlotChoice.read(await call.json())
    deployment = local_model(call.engine, named.model)
    if not deployment.local:
        raise RequestError("The model is not loaded.", status=409, code="not_loaded")
    replicas = deployment.local.slots.scheduler.replicas
    replica_numbers = _chosen("replica", named.replica, len(replicas))
    slot_numbers = _chosen("slot", named.slot, len(replicas[0].slots))
    erased = [{"replica": replica, "slot": slot} for replica in replica_numbers for slot in slot_numbers]
    async with call.engine.using(deployment.name) as backend:
        assert isinstance(backend, LocalBackend)
        for place in erased:
            await backend.eraser.erase_slot(place["replica"], place["slot"])
    return {"erased": erased}


def _chosen(name: str, number: int | None, count: int) -> list[int]:
    """All of them, unless one is named."""
    if number is None:
        return list(range(count))
    if not 0 <= number < count:
        raise invalid(name, f"must be from 0 to {count - 1}")
    return [number]


def local_model(engine: Engine, name: str | None) -> Deployment:
    deployment = engine.find(name)
    if deployment.config.is_remote:
        raise RequestError("The model runs elsewhere. Ask there.", status=409, code="remote_model")
    return deployment


def newest_records(engine: Engine, count: int) -> list[Record]:
    records = engine.request_log.newest(count)
    if engine.setup.config.log_prompts:
        return records
    return list(map(without_text, records))


def admin_route(
    method: str,
    path: str,
    handler: Callable[[HttpCall], Awaitable[Any]],
    rights: Rights = Rights.ADMIN,
    query: Collection[str] = (),
) -> Route:
    """It refuses any parameter that is not in `query`."""

    async def checked(call: HttpCall) -> Any:
        unknown = [name for name in call.http.query if name not in query]
        if unknown and call.http.path == path:  # Another route may have passed its call on to this one.
            raise invalid(unknown[0][:40], "is no parameter of this route")
        return await handler(call)

    return Route(method, path, checked, rights)


ROUTES = [
    admin_route("GET", "/admin/status", _status, Rights.MONITOR),
    admin_route("GET", "/admin/requests", _requests),
    admin_route("GET", "/admin/history", _history, Rights.MONITOR),
    admin_route("GET", "/admin/logs", server_logs),
    admin_route("POST", "/admin/load", _load),
    admin_route("POST", "/admin/unload", _unload),
    admin_route("POST", "/admin/erase", _erase),
    Route("GET", "/metrics", _metrics, Rights.MONITOR),
]
