"""What a test gets back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warmslot.errors import RequestError
from warmslot.plugin import JSON, Prompt, Record, Reply, Request


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """Of one request that was answered."""

    request: Request
    """As the plugins left it. `request.model` is the model that they chose."""

    prompt: Prompt
    """Empty if no model was given one."""

    reply: Reply
    record: Record

    prefill: str | None
    """What one of the plugins under test asked to have evaluated before the next turn."""


@dataclass(frozen=True, kw_only=True)
class Response:
    """Of one HTTP call, as its client gets it."""

    status: int
    headers: Mapping[str, str]
    text: str

    outcomes: list[Outcome]
    """Of the call's requests, in the order in which they began. Those that hooks made are among them."""

    @property
    def json(self) -> Any:
        return json.loads(self.text)

    @property
    def events(self) -> list[JSON]:
        """The objects of a stream, of server-sent events or of lines."""
        lines = (line.removeprefix("data: ") for line in self.text.split("\n"))
        return [json.loads(line) for line in lines if line.startswith("{")]

    def refusal(self) -> RequestError:
        """The error that an answer in OpenAI's form stands for."""
        error = self.events[-1]["error"]
        return RequestError(error["message"], status=self.status, code=error["code"], param=error["param"])
