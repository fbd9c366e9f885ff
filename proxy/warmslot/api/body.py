"""Reading a JSON body within bounds."""

from typing import Any

from aiohttp import web

from warmslot.api.json_text import MAX_WHOLE_BYTES, JsonText
from warmslot.api.uploads import UPLOAD
from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.tasks import give_way
from warmslot.validation.fields import invalid
from warmslot.validation.json_size import MAX_DEPTH, MAX_NAMES, JsonSize, is_too_deep, is_too_wide

PIECE_BYTES = 256 * 1024
"""A body is measured in pieces of this size, and other streams go on between them."""


async def read_json(http: web.Request, limit: int, notes: JSON | None = None) -> JSON:
    data = await _read(http, limit)
    return await http[UPLOAD].work(parse_json, data, notes)


async def read_body(http: web.Request, limit: int) -> Any:
    """For the rare route whose body is no object."""
    return parse_json(b'{"body":%b}' % bytes(await _read(http, limit)))["body"]


async def _read(http: web.Request, limit: int) -> bytearray:
    if (http.content_length or 0) > limit:
        raise _too_large(limit)
    data = bytearray()
    size = JsonSize()
    upload = http[UPLOAD]
    try:
        async with upload.arriving():
            while piece := await http.content.read(PIECE_BYTES):
                data += piece
                if len(data) > limit:
                    raise _too_large(limit)
                upload.hold(len(piece) + size.add(piece))
                await give_way()
    except web.RequestPayloadError:
        raise RequestError("The body can't be decoded as its headers say.", code="invalid_body") from None
    return data


def _too_large(limit: int) -> RequestError:
    return RequestError(f"The body is larger than {limit} bytes.", status=413, code="body_too_large")


def parse_json(data: bytes | bytearray, notes: JSON | None = None) -> JSON:
    text = JsonText(data)
    body = text.parse()
    if text.was_mended and notes is not None:
        notes["repaired"] = {"characters_replaced": ["body"]}
    if text.has_quoted_integers and notes is not None:
        notes.setdefault("repaired", {})["values_quoted"] = ["messages"]
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    is_plainly_shallow = len(data) < PIECE_BYTES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH
    if not is_plainly_shallow and is_too_deep(body):
        name = next(name for name, value in body.items() if is_too_deep([value]))
        raise invalid(name[:100], f"is nested more than {MAX_DEPTH} levels deep")
    may_be_wide = len(data) > MAX_WHOLE_BYTES or (len(data) > MAX_NAMES and data.count(b":") > MAX_NAMES)
    if may_be_wide and is_too_wide(body):
        name = next((name for name, value in body.items() if is_too_wide(value)), "body")
        raise invalid(name[:100], f"has an object of more than {MAX_NAMES} fields")
    return body
