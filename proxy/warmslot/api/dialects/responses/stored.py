"""Reading a stored response back: whole, as a stream, or the items that led to it."""

from typing import Literal

from aiohttp import web
from pydantic import ConfigDict, Field

from warmslot.api.dialects.responses.echo import echo_of, sampling_of
from warmslot.api.dialects.responses.events import Events
from warmslot.api.dialects.responses.store import ResponseStore
from warmslot.plugin import JSON, Call, Typed
from warmslot.validation.fields import invalid

UNFINISHED: JSON = {
    "status": "in_progress",
    "completed_at": None,
    "error": None,
    "incomplete_details": None,
    "output": [],
    "usage": None,
}


class _Retrieval(Typed):
    model_config = ConfigDict(strict=False)

    stream: bool = False
    starting_after: int = Field(-1, ge=-1)


class _Page(Typed):
    model_config = ConfigDict(strict=False)

    after: str = ""
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


async def retrieve(store: ResponseStore, call: Call) -> JSON | web.Response:
    query = _Retrieval.read(dict(call.http.query))
    response = UNFINISHED | store.get(call.params["id"])
    response |= echo_of(response) | sampling_of(response, {})
    if not query.stream:
        return response
    events = Events(skipped=query.starting_after + 1)
    stream = [events.status(kind, response | UNFINISHED) for kind in ("created", "in_progress")]
    stream += map(events.whole, response["output"])
    stream.append(events.status(response["status"], response))
    return web.Response(body=b"".join(stream), content_type="text/event-stream", headers={"Cache-Control": "no-cache"})


async def input_items(store: ResponseStore, call: Call) -> JSON:
    query = _Page.read(dict(call.http.query))
    items = await store.input_items(call.params["id"])
    if query.order == "desc":
        items.reverse()
    identities = [item["id"] for item in items]
    if query.after and query.after not in identities:
        raise invalid("after", "is not the id of one of the response's input items")
    start = identities.index(query.after) + 1 if query.after else 0
    page = items[start : start + query.limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
        "has_more": start + query.limit < len(items),
    }
