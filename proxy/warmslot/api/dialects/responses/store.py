"""The responses that `previous_response_id` can name."""

import asyncio
import contextlib
import re
import sqlite3
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import orjson

from warmslot.errors import RequestError
from warmslot.pipeline.json_list import dumps
from warmslot.plugin import JSON, Message
from warmslot.plugin_manager.database import RESPONSES, Database
from warmslot.plugin_manager.journal import Place
from warmslot.plugin_manager.retention import erase_conversation
from warmslot.validation.chat import MAX_MESSAGES
from warmslot.validation.fields import invalid

VERSION = 1
LARGEST_SHARE = 8
"""One response may take this part of the database, so that it can't push all else out."""
_UNWRITABLE = "The database in `state_dir` can't be written to. Its disk may be full."
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_[0-9]+")


@dataclass
class ResponseStore:
    """One call's view of its scope's responses. Each holds only the messages that it added."""

    database: Database
    scope: str
    database_limit: int
    history_limit: int

    hold: Callable[[int], None] = lambda size: None
    """Told of the bytes that are read for a request, as those take memory just as its body does."""

    conversation: str = ""
    """The call's `Request.stored_conversation`."""

    _read_bytes: int = 0

    def put(self, response: JSON, question: bytes, answer: list[Message]) -> str | None:
        """`question` is the JSON of the new input messages. Returns why the response was not stored, if it was not."""
        entry = {"response": response, "question": orjson.Fragment(question), "answer": answer}
        value = dumps(entry | {"conversation": self.conversation})
        if len(value) > self.database_limit // LARGEST_SHARE:
            return "The input is too large for `cache.plugins`."
        return None if self.database.write(self._owner, response["id"], VERSION, value) else _UNWRITABLE

    def get(self, identity: str) -> JSON:
        response: JSON = self._entry(identity)["response"]
        return response

    async def delete(self, identity: str, forget: Callable[[str, list[Message], str], Awaitable[None]]) -> None:
        """`forget` drops the cached states that hold messages. The response goes last, so that a retry can find it."""
        entry = self._entry(identity)
        try:
            await forget(self.scope, entry["question"] + entry["answer"], entry["response"].get("model", ""))
            await erase_conversation(self.database, self.scope, _conversation_of(entry), Place("", RESPONSES, identity))
        except (OSError, sqlite3.Error):
            message = f"It was not deleted. {_UNWRITABLE}"
            raise RequestError(message, status=503, code="storage_failed", retry_after=5) from None

    def item(self, identity: str, param: str) -> JSON:
        """An output item. Its id holds its response's."""
        match = _ITEM_ID.fullmatch(identity)
        entry = self._read(f"resp_{match[1]}") if match else None
        items: list[JSON] = entry["response"]["output"] if entry else []
        if item := next((item for item in items if item.get("id") == identity), None):
            self._count(len(orjson.dumps(item)), invalid(param, "and the references before it exceed `limits.body`"))
            return item
        raise RequestError(f"There is no stored item {identity[:100]!r}.", code="item_not_found", param=param)

    async def history(self, last: str) -> list[Message]:
        """The conversation up to and including a response, without any `instructions`."""
        too_long = _forgotten(last, "ends a conversation that is longer than a request may be")
        turns: list[list[Message]] = []
        identity = last
        messages = 0
        while identity:
            entry = self._read(identity)
            if not entry:
                raise _forgotten(last, "was not stored, or has been forgotten")
            self.conversation = _conversation_of(entry)
            turns.append(entry["question"] + entry["answer"])
            self._count(len(orjson.dumps(turns[-1])), too_long)
            messages += max(len(turns[-1]), 1)
            if messages > MAX_MESSAGES:
                raise too_long
            identity = entry["response"]["previous_response_id"]
            await asyncio.sleep(0)  # There may be thousands, and other streams must go on.
        return [message for turn in reversed(turns) for message in turn]

    @property
    def _owner(self) -> tuple[str, str, str]:
        return "", RESPONSES, self.scope

    def _count(self, size: int, refusal: RequestError) -> None:
        self._read_bytes += size
        if self._read_bytes > self.history_limit:
            raise refusal
        self.hold(size)

    def _entry(self, identity: str) -> JSON:
        if entry := self._read(identity):
            return entry
        raise RequestError(f"There is no response {identity[:100]!r}.", status=404, code="response_not_found")

    def _read(self, identity: str) -> JSON | None:
        """A value from the first release had no checksum when it was written, so its shape is checked too."""
        if not identity.isascii():
            return None
        for _, version, value in self.database.read(self._owner, [identity]):
            with contextlib.suppress(orjson.JSONDecodeError):
                entry = orjson.loads(value)
                match entry:
                    case {
                        "response": {"output": list(), "previous_response_id": str() | None},
                        "question": list(),
                        "answer": list(),
                    } if version == VERSION:
                        return dict(entry)
        return None


def _conversation_of(entry: JSON) -> str:
    """Releases before 0.2.0 noted none."""
    return str(entry.get("conversation") or entry["response"].get("id"))


def _forgotten(identity: str, problem: str) -> RequestError:
    message = f"Previous response {identity[:100]!r} {problem}. Send the conversation in `input` instead."
    return RequestError(message, code="previous_response_not_found", param="previous_response_id")
