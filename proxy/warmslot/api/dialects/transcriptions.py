"""OpenAI's audio transcriptions, as a chat that asks for one."""

import asyncio
import base64
import contextlib
from collections.abc import Sequence
from typing import Literal

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError

from warmslot.api.dialects.base import BuiltInDialect, event
from warmslot.api.dialects.ignored import report_ignored
from warmslot.api.dialects.translation import ONE_CHOICE, text_part
from warmslot.api.uploads import UPLOAD
from warmslot.errors import RequestError
from warmslot.plugin import JSON, Call, Delta, Reply, Request, Typed
from warmslot.validation.fields import invalid

INSTRUCTION = "Transcribe audio to text"
"""The words that llama-server uses, so that a model gets the same prompt from both."""

_TEXT_FIELDS = ("model", "prompt", "language", "response_format")
_FILE_PART = "messages[0].content[1].input_audio"


class Form(Typed):
    response_format: Literal["json", "text", ""] = ""
    prompt: str = ""
    language: str = ""


class Transcription(BuiltInDialect):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    async def read(self, call: Call) -> JSON:
        return await read_form(call.http, self._max_bytes)

    def translate(self, body: JSON, origin: Request) -> JSON:
        file = body.pop("file", None)
        if not (file and isinstance(file, bytes)):
            raise invalid("file", "must be an uploaded audio file")
        form = Form.read(body)
        self.format = form.response_format or "json"
        self.answers_in_json = self.format == "json"
        words = form.prompt or INSTRUCTION
        if form.language:
            words += f" (language: {form.language})"
        chat = {}
        for name, value in body.items():
            # A form spells OpenAI's arrays and objects with brackets. They are about timestamps, speakers and scores.
            if "[" in name or name == "chunking_strategy":
                report_ignored(origin, name.partition("[")[0])
            elif isinstance(value, bytes):
                raise invalid(name[:100], "can't be an upload: only `file` can")
            elif name not in _TEXT_FIELDS:
                chat[name] = value
        # The server reads the format from the bytes, but older builds want one named.
        audio = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
        return chat | ONE_CHOICE | {"messages": [{"role": "user", "content": [text_part(words), audio]}]}

    def whole(self, replies: Sequence[Reply]) -> JSON | str:
        return replies[0].content if self.format == "text" else self._done(replies[0])

    def error_body(self, error: RequestError) -> JSON:
        """A plugin that refuses the audio names its part in the chat, which the client never saw."""
        if error.param == _FILE_PART:
            message = error.message.replace(_FILE_PART, "file")
            error = RequestError(message, status=error.status, code=error.code, param="file")
        return super().error_body(error)

    def _done(self, reply: Reply) -> JSON:
        usage = {
            "type": "tokens",
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.generated_tokens,
            "total_tokens": reply.prompt_tokens + reply.generated_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
        return {"type": "transcript.text.done", "text": reply.content, "usage": usage, **self.notes(0)}

    def keep_alive(self) -> bytes:
        return _piece("")

    def delta(self, index: int, delta: Delta) -> bytes:
        return _piece(delta.content) if delta.content else b""

    def end_choice(self, index: int, reply: Reply) -> bytes:
        return event(self._done(reply)) + b"data: [DONE]\n\n"


async def read_form(http: web.Request, limit: int) -> JSON:
    """Uploads come as bytes. Every other field is text on the wire, so numbers and booleans get their types back."""
    if http.content_type != "multipart/form-data":
        raise RequestError("The body must be multipart/form-data, with the audio in `file`.", code="invalid_body")
    try:
        if (http.content_length or 0) > limit:
            raise web.HTTPRequestEntityTooLarge(limit)
        async with http[UPLOAD].arriving():
            form = await http.clone(client_max_size=limit).post()
        http[UPLOAD].hold(http.content.total_bytes)
    except web.HTTPRequestEntityTooLarge:
        message = f"The body is larger than {limit} bytes, or has too many fields."
        raise RequestError(message, status=413, code="body_too_large") from None
    # aiohttp has no one error for a malformed form.
    except (ValueError, LookupError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError):
        raise RequestError("The body is not a valid multipart form.", code="invalid_body") from None
    body: JSON = {}
    for name, value in form.items():
        if isinstance(value, web.FileField):
            with value.file:
                body[name] = await asyncio.to_thread(value.file.read)
        elif isinstance(value, str):
            body[name] = value if name in _TEXT_FIELDS else _typed(value)
        else:
            body[name] = bytes(value)
    return body


def _typed(text: str) -> str | float:
    with contextlib.suppress(orjson.JSONDecodeError):
        value = orjson.loads(text)
        if isinstance(value, int | float):
            return value
    return text


def _piece(text: str) -> bytes:
    return event({"type": "transcript.text.delta", "delta": text})
