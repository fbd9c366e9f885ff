"""`/api/pull`, which fetches the files of a model that the configuration serves, and of no other."""

import asyncio
import contextlib

import orjson
from aiohttp import web

from warmslot.plugin import JSON, Call, RequestError
from warmslot_plugins.ollama.bodies import PullBody, error_body
from warmslot_plugins.ollama.models import own_name

QUIET_SECONDS = 5
_SUCCESS = {"status": "success"}


async def pull(call: Call) -> JSON | web.StreamResponse:
    sent = PullBody.read(await call.json())
    fetching = asyncio.create_task(_fetch(own_name(sent.model or sent.name, call), call))
    try:
        if not sent.stream:
            call.promise_json()
            return await fetching
        await asyncio.wait([fetching], timeout=QUIET_SECONDS)
        if fetching.done():
            fetching.result()  # A quick refusal keeps its status.
        return await _report(fetching, call.http)
    finally:
        fetching.cancel()


async def _fetch(name: str, call: Call) -> JSON:
    try:
        await call.post("/models", {"model": name})
    except RequestError as error:
        if error.code != "model_not_found":
            raise
        message = f"{error.message} This is Warmslot, which pulls only the models in its configuration."
        raise RequestError(message, status=error.status, code=error.code) from None
    return _SUCCESS


async def _report(fetching: asyncio.Task[JSON], http: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"})
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        while not fetching.done():
            await response.write(_line({"status": "downloading"}))
            await asyncio.wait([fetching], timeout=QUIET_SECONDS)
        try:
            last = fetching.result()
        except RequestError as error:
            last = error_body(error)
        await response.write(_line(last))
    return response


def _line(fields: JSON) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)
