"""What the built-in dialects have in common."""

import abc
import time
from typing import ClassVar

from warmslot.api.dialects.ignored import Options, report_options
from warmslot.pipeline.json_list import dumps
from warmslot.plugin import JSON, Dialect, Reply, Request
from warmslot.validation.generation import Delivery


def event(data: JSON) -> bytes:
    return b"data: " + dumps(data) + b"\n\n"


class BuiltInDialect(Dialect):
    answers_in_json = True
    unserved: ClassVar[Options] = {}

    def parse(self, body: JSON, origin: Request) -> JSON:
        self.id = origin.id
        self.created = int(time.time())
        options = Delivery.read({"stream_options": body.get("stream_options")}).stream_options
        self.wants_usage = bool(options and options.include_usage)
        report_options(body, origin, {**self.unserved, "stream_options.include_obfuscation": ()})
        body.pop("stream_options", None)
        common = {field: body.pop(field) for field in ("stream", "model") if field in body}
        return self.translate(body, origin) | common

    @abc.abstractmethod
    def translate(self, body: JSON, origin: Request) -> JSON:
        """As `parse`, for the fields that are the dialect's own."""

    @property
    def model(self) -> str:
        """The model that answers, which a plugin may have chosen."""
        return self.requests[0].model

    def wants_no_tokens(self, index: int) -> bool:
        """A limit of 0 asks only that the prompt be evaluated. The server yields one token all the same."""
        return self.requests[index].max_tokens == 0

    def within_limit(self, index: int, reply: Reply) -> Reply:
        if not self.wants_no_tokens(index):
            return reply
        return Reply(
            finish_reason="length",
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            extra=reply.extra,
        )

    def notes(self, index: int) -> JSON:
        notes = self.requests[index].notes
        return {"warmslot": notes} if notes else {}
