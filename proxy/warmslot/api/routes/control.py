"""The routes that steer a model: ending a reply's reasoning, and choosing LoRA adapters."""

from aiohttp import web

from warmslot.api.auth import SCOPE
from warmslot.api.body import read_body, read_json
from warmslot.api.streaming import json_response
from warmslot.engine.adapters import list_adapters, set_adapters
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UpstreamError
from warmslot.pipeline.generation import CONTROL
from warmslot.validation.fields import expect, invalid, objects

ADAPTERS = "/lora-adapters"
MAX_BODY = 64 * 1024
MAX_ADAPTERS = 1024


class Controls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.routes = [
            web.post(CONTROL, self._control),
            web.get(ADAPTERS, self._list_adapters),
            web.post(ADAPTERS, self._set_adapters),
        ]

    async def _control(self, http: web.Request) -> web.Response:
        body = await read_json(http, MAX_BODY)
        identity, action = (expect(body.get(name), str, name) for name in ("id", "action"))
        generations = self._engine.generations(http[SCOPE], identity.removeprefix("chatcmpl-"))
        try:
            answers = [answer for generation in generations if (answer := await generation.control(action))]
        except UpstreamError as error:
            if error.status != 404:
                raise
            raise RequestError("This llama-server can't steer a reply.", status=501, code="not_supported") from None
        return json_response(answers[0] if answers else {"success": False, "message": "No such reply is running."})

    async def _list_adapters(self, http: web.Request) -> web.Response:
        return json_response(await list_adapters(self._engine, http.query.get("model")))

    async def _set_adapters(self, http: web.Request) -> web.Response:
        entries = objects(await read_body(http, MAX_BODY), "body", MAX_ADAPTERS)
        scales = {
            expect(entry.get("id"), int, f"{name}.id"): expect(entry.get("scale"), float, f"{name}.scale")
            for name, entry in entries
        }
        if len(scales) < len(entries):
            raise invalid("body", "names an adapter twice")
        await set_adapters(self._engine, http.query.get("model"), scales)
        return json_response({"success": True})
