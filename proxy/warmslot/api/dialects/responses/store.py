"""The responses that `previous_response_id` can name."""

import asyncio
import re
from dataclasses import dataclass

import orjson

from warmslot.errors import RequestError
from warmslot.plugin import JSON, Message
from warmslot.plugin_manager.database import Database
from warmslot.validation.chat import MAX_MESSAGES

VERSION = 1
LARGEST_SHARE = 8
"""One response may take this part of the database, so that it can't push all else out."""
_OWNER = ":responses"
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_[0-9]+")


@dataclass(frozen=True)
class ResponseStore:
    """One scope's responses. Each holds only the messages that it added, so a conversation is kept once."""

    database: Database
    scope: str
    database_limit: int
    history_limit: int

    def put(self, response: JSON, question: bytes, answer: list[Message]) -> bool:
        """`question` is the JSON of the new input messages. Returns whether the response fitted."""
        value = orjson.dumps({"response": response, "question": orjson.Fragment(question), "answer": answer})
        if fits := len(value) <= self.database_limit // LARGEST_SHARE:
            self.database.write(self._owner, response["id"], VERSION, value)
        return fits

    def get(self, identity: str) -> JSON:
        if not (value := self._read(identity)):
            raise RequestError(f"There is no response {identity[:100]!r}.", status=404, code="response_not_found")
        response: JSON = orjson.loads(value)["response"]
        return response

    def delete(self, identity: str) -> None:
        self.get(identity)
        self.database.write(self._owner, identity, VERSION, None)

    def item(self, identity: str, param: str) -> JSON:
        """An output item. Its id holds its response's."""
        match = _ITEM_ID.fullmatch(identity)
        value = self._read(f"resp_{match[1]}") if match else None
        items: list[JSON] = orjson.loads(value)["response"]["output"] if value else []
        if item := next((item for item in items if item["id"] == identity), None):
            return item
        raise RequestError(f"There is no stored item {identity[:100]!r}.", code="item_not_found", param=param)

    async def history(self, last: str) -> list[Message]:
        """The conversation up to and including a response, without any `instructions`."""
        turns: list[list[Message]] = []
        identity, size = last, 0
        while identity:
            if not (value := self._read(identity)):
                raise _forgotten(last, "was not stored, or has been forgotten")
            entry = orjson.loads(value)
            turns.append(entry["question"] + entry["answer"])
            size += len(orjson.dumps(turns[-1]))
            if size > self.history_limit or len(turns) > MAX_MESSAGES:
                raise _forgotten(last, "ends a conversation that is longer than a request may be")
            identity = entry["response"]["previous_response_id"]
            await asyncio.sleep(0)  # There may be thousands, and other streams must go on.
        return [message for turn in reversed(turns) for message in turn]

    @property
    def _owner(self) -> tuple[str, str, str]:
        return "", _OWNER, self.scope

    def _read(self, identity: str) -> bytes | None:
        rows = self.database.read(self._owner, [identity]) if identity.isascii() else []
        return next((value for _, version, value in rows if version == VERSION), None)


def _forgotten(identity: str, problem: str) -> RequestError:
    message = f"Previous response {identity[:100]!r} {problem}. Send the conversation in `input` instead."
    return RequestError(message, code="previous_response_not_found", param="previous_response_id")
