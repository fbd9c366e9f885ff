"""The routes that steer a model: ending a reply's reasoning, and choosing LoRA adapters."""

from typing import Any

from warmslot.api.body import read_body, read_json
from warmslot.api.call import HttpCall
from warmslot.engine.adapters import list_adapters, set_adapters
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.generation import CONTROL
from warmslot.plugin import Rights, Route, Typed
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


async def _list_adapters(call: HttpCall) -> Any:
    return await list_adapters(call.engine, call.http.query.get("model"))


async def _set_adapters(call: HttpCall) -> Any:
    entries = Scales.read({"body": await read_body(call.http, MAX_BODY)}).body
    scales = {entry.id: entry.scale for entry in entries}
    if len(scales) < len(entries):
        raise invalid("body", "names an adapter twice")
    await set_adapters(call.engine, call.http.query.get("model"), scales)
    return {"success": True}


ROUTES = [
    Route("POST", CONTROL, _control),
    Route("GET", "/lora-adapters", _list_adapters),
    Route("POST", "/lora-adapters", _set_adapters, Rights.ADMIN),
]
