"""Reading a JSON body within bounds."""

import codecs
from typing import Any

import orjson
from aiohttp import web

from warmslot.api.surrogates import without_broken_characters
from warmslot.api.uploads import UPLOAD
from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.tasks import give_way
from warmslot.validation.fields import invalid
from warmslot.validation.json_size import MAX_DEPTH, JsonSize, is_too_deep

PIECE_BYTES = 256 * 1024
"""A body is measured in pieces of this size, and other streams go on between them."""


async def read_json(http: web.Request, limit: int, notes: JSON | None = None) -> JSON:
    data = await _read(http, limit)
    try:
        return await http[UPLOAD].work(parse_json, data)
    except RequestError as error:
        if error.code != "invalid_json" or "surrogate" not in error.message:
            raise
    if notes is not None:
        notes["repaired"] = {"characters_replaced": ["body"]}
    return await http[UPLOAD].work(lambda: parse_json(without_broken_characters(bytes(data))))


async def read_body(http: web.Request, limit: int) -> Any:
    """For the rare route whose body is no object."""
    return parse_json(b'{"body":%b}' % bytes(await _read(http, limit)))["body"]


async def _read(http: web.Request, limit: int) -> bytearray:
    if (http.content_length or 0) > limit:
        raise _too_large(limit)
    data, size, upload = bytearray(), JsonSize(), http[UPLOAD]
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


def parse_json(data: bytes | bytearray) -> JSON:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise RequestError("The body is UTF-16. JSON must be sent as UTF-8.", code="invalid_json")
        body = orjson.loads(data[3:] if data.startswith(codecs.BOM_UTF8) else data)
    except orjson.JSONDecodeError as error:
        if "memory" in error.msg.lower():  # orjson reports a failed allocation as a fault of the text.
            raise MemoryError from None
        raise RequestError(f"The body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", code="invalid_json")
    if is_too_deep(body):
        name = next(name for name, value in body.items() if is_too_deep([value]))
        raise invalid(name[:100], f"is nested more than {MAX_DEPTH} levels deep")
    return body
