"""The routes that steer a model: ending a reply's reasoning, and choosing LoRA adapters."""

from pathlib import PurePath
from typing import Any

from warmslot.api.body import read_body, read_json
from warmslot.api.call import HttpCall
from warmslot.api.routes.admin import local_model
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.generation import CONTROL
from warmslot.plugin import JSON, Rights, Route, Typed
from warmslot.validation.fields import invalid
from warmslot.validation.generation import Adapters

MAX_BODY = 64 * 1024


class Control(Typed):
    id: str
    action: str


class Scales(Typed):
    body: Adapters


async def _control(call: HttpCall) -> Any:
    body = Control.read(await read_json(call.http, MAX_BODY))
    generations = call.engine.generations(call.scope, body.id.removeprefix("chatcmpl-"))
    try:
        answers = [answer for generation in generations if (answer := await generation.control(body.action))]
    except UpstreamError as error:
        if error.status != 404:
            raise
        raise RequestError("This llama-server can't steer a reply.", status=501, code="not_supported") from None
    return answers[0] if answers else {"success": False, "message": "No such reply is running."}


async def _list_adapters(call: HttpCall) -> list[JSON]:
    model = call.http.query.get("model")
    async with call.engine.using(model) as backend:
        adapters: list[JSON] = await backend.get("/lora-adapters")
        chosen = {one["id"]: one for one in call.engine.find(model).adapters}
    return [one | {"path": PurePath(one["path"]).name} | chosen.get(one["id"], {}) for one in adapters]


async def _set_adapters(call: HttpCall) -> JSON:
    """As on a bare server, an adapter that is left out gets a scale of 0.

    The server could change the scales itself, but would then reuse what it had evaluated with the old ones. So they
    are kept here, and go with each request, as a `lora` of the client's own would.
    """
    entries = Scales.read({"body": await read_body(call.http, MAX_BODY)}).body
    scales = {entry.id: entry.scale for entry in entries}
    if len(scales) < len(entries):
        raise invalid("body", "names an adapter twice")
    deployment = local_model(call.engine, call.http.query.get("model"))
    async with call.engine.using(deployment.name) as backend:
        at_launch = {one["id"]: one["scale"] for one in await backend.get("/lora-adapters")}
        if unknown := scales.keys() - at_launch.keys():
            raise RequestError(f"The model has no adapter {min(unknown)}.", code="invalid_value", param="id")
        wanted = {number: float(scales.get(number, 0)) for number in at_launch}
        chosen = [{"id": number, "scale": scale} for number, scale in wanted.items()]
        deployment.adapters = [] if wanted == at_launch else chosen
    return {"success": True}


ROUTES = [
    Route("POST", CONTROL, _control),
    Route("GET", "/lora-adapters", _list_adapters),
    Route("POST", "/lora-adapters", _set_adapters, Rights.ADMIN),
]
