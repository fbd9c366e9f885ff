"""Trying a request's fields apart from its history."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmslot.plugin import JSON, Message, Model, unless_refused

MAX_TRIALS = 256
"""For one refusal. Beyond that, everything counts as refused."""


@dataclass(frozen=True)
class Change:
    name: str
    places: list[str]

    fields: JSON
    """New values for the body. None removes a field."""

    relaxes: bool = False
    """Whether the reply is no longer held to what stood at the places."""

    @staticmethod
    def applied(changes: Sequence["Change"], fields: JSON) -> JSON:
        for change in changes:
            fields = fields | change.fields
        return {name: value for name, value in fields.items() if value is not None}


class Trials:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._left = MAX_TRIALS

    async def accepts(self, fields: JSON, *prefill: Message) -> bool:
        if not self._left:
            return False
        self._left -= 1
        body = fields | {"messages": [{"role": "user", "content": "Hello"}, *prefill]}
        return await unless_refused(self._model.render(body)) is not None
