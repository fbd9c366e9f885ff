"""HTTP responses that are sent whole."""

import logging
from collections.abc import Callable
from typing import Any

from aiohttp import web

from warmslot.errors import RequestError
from warmslot.pipeline.json_list import dumps
from warmslot.plugin import JSON

log = logging.getLogger(__name__)

LARGE_BYTES = 1024**2


class _LargeResponse(web.Response):
    """aiohttp would copy the whole body, to send it in one write with the headers."""

    _send_headers_immediately = True


def as_response(result: Any, status: int = 200) -> web.StreamResponse:
    """From what a route's handler returned."""
    if isinstance(result, web.StreamResponse):
        return result
    if isinstance(result, str):
        return web.Response(text=result, status=status)
    body = dumps(result)
    kind = _LargeResponse if len(body) > LARGE_BYTES else web.Response
    return kind(body=body, status=status, content_type="application/json")


def error_response(error: RequestError, form: Callable[[RequestError], JSON]) -> web.StreamResponse:
    response = as_response(form(error), error.status)
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    return response


def as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, MemoryError):
        log.error("A request was refused for lack of memory. Give Warmslot more, or lower `limits.body`.")
        message = "Warmslot has too little memory for a request of this size."
        return RequestError(message, status=503, code="out_of_memory", retry_after=5)
    log.error("A request failed unexpectedly", exc_info=error)
    return RequestError.unexpected()
