"""An API for generation, translated to the one form that the pipeline knows."""

import abc
from collections.abc import Sequence
from typing import Any

import orjson

from warmslot.errors import RequestError, openai_error
from warmslot.plugin.messages import JSON
from warmslot.plugin.reply import Delta, Reply
from warmslot.plugin.request import Request
from warmslot.plugin.routes import Call, Rights


class Dialect(abc.ABC):
    """One instance serves one call. The methods that return bytes write its stream, in the order given here."""

    rights = Rights.KEY

    content_type = "text/event-stream"
    """Of a stream. The dialect frames each event itself."""

    streaming = False
    """The default, for a body with no `stream`."""

    answers_in_json = False
    """Whether `whole` is sure to give JSON. A client that waits long for that is sent spaces meanwhile."""

    stops: Sequence[str] = ()
    """Stop strings for Warmslot to look for. The one that is met is the reply's `extra["stopping_word"]`."""

    infill = False
    """Whether a completion has `input_prefix` and `input_suffix`, for the model to fill in between."""

    requests: Sequence[Request] = ()
    """One for each choice. Warmslot sets this after `parse`."""

    async def read(self, call: Call) -> JSON:
        return await call.json()

    async def answer_directly(self, body: JSON, call: Call) -> Any:
        """The answer to a body that asks for no reply, as from a route's handler. None goes on to `parse`."""
        return None

    @abc.abstractmethod
    def parse(self, body: JSON, origin: Request) -> JSON:
        """Return the body as OpenAI chat, or set `origin.kind` and return a completion in llama-server's form.

        Warmslot then checks it as it does any client's. What is put in `origin.notes` goes to each request.
        """

    @abc.abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Any:
        """The answer to a call that is not streamed: a JSON value, or a text."""

    def error_body(self, error: RequestError) -> JSON:
        """It may be called before `read`."""
        return openai_error(error)

    def start(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        """An event that says nothing, sent after 5 quiet seconds. Several agents take a comment for silence."""
        return b""

    @abc.abstractmethod
    def delta(self, index: int, delta: Delta) -> bytes: ...

    @abc.abstractmethod
    def end_choice(self, index: int, reply: Reply) -> bytes: ...

    def end(self, replies: Sequence[Reply]) -> bytes:
        return b""

    def failure(self, error: RequestError) -> bytes:
        """Ends a stream that has begun. By default, a server-sent event or a line of JSON."""
        frame = b"data: %b\n\n" if self.content_type == "text/event-stream" else b"%b\n"
        return frame % orjson.dumps(self.error_body(error))
