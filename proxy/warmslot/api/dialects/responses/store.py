"""The responses that `previous_response_id` can name."""

import asyncio
import contextlib
import re
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import orjson

from warmslot.api.dialects.responses.listed_items import INPUT_PREFIX, is_reference, items_of, listed
from warmslot.api.dialects.responses.request import BroughtTools
from warmslot.errors import RequestError
from warmslot.pipeline.json_list import dumps
from warmslot.plugin import JSON, Message, ScopedCache, text_of
from warmslot.plugin.texts import Rewrite, rewritten_by
from warmslot.plugin_manager.database import RESPONSES, Database
from warmslot.plugin_manager.journal import Place
from warmslot.plugin_manager.retention import erase_conversation
from warmslot.validation.chat import MAX_MESSAGES
from warmslot.validation.fields import invalid

VERSION = 1
LARGEST_SHARE = 8
"""One response may take this part of the database, so that it can't push all else out."""
MAX_CONFIDENTIAL_BYTES = 64 * 1024**2
MAX_KEPT_TWICE = 1024**2
_UNWRITABLE = "The database in `state_dir` can't be written to. Its disk may be full."
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_[0-9]+")


@dataclass
class Question:
    """What one call adds to its conversation, as JSON text: checks and plugins change the originals in place."""

    messages: bytes

    items: bytes = b""
    """Its `input`, to be listed. Where that is a string, or too large to keep twice, `messages` stand for it."""

    tools: bytes = b""
    """Those that its items brought. A compaction also has those of the responses that it replaces."""

    kept: bytes = b""
    """For a compaction: the messages that stand, with its answer, for the whole conversation."""

    rewritten: bytes = b""
    """The texts of `messages` as the model read them, if a plugin changed them. A deletion looks for these."""

    @classmethod
    def of(cls, messages: list[Message], items: object, tools: BroughtTools) -> Self:
        question = cls(orjson.dumps(messages))
        if isinstance(items, list) and len(question.messages) <= MAX_KEPT_TWICE:
            question.items = orjson.dumps(items)
        if tools.listed or tools.defined:
            question.tools = orjson.dumps(tools.model_dump(serialize_as_any=True))
        return question

    def note_rewrites(self, rewrites: Sequence[Rewrite]) -> None:
        if rewrites:
            texts = [{"role": one["role"], "content": text_of(one)} for one in orjson.loads(self.messages)]
            self.rewritten = orjson.dumps(rewritten_by(rewrites, {"messages": texts})["messages"])


@dataclass
class ResponseStore:
    """One call's view of its scope's responses. Each holds only the messages that it added."""

    database: Database
    scope: str
    database_limit: int
    history_limit: int

    confidential: ScopedCache[tuple[str, str], bytes]
    """The entries that must stay off the disk. Each has a stub in the database, and is gone once that is deleted."""

    hold: Callable[[int], None] = lambda size: None
    """Told of the bytes that are read for a request, as those take memory just as its body does."""

    conversation: str = ""
    """The call's `Request.stored_conversation`."""

    earlier_tools: list[BroughtTools] = field(default_factory=list)
    """What the input of each response in its `history` brought, oldest first."""

    _read_bytes: int = 0

    def put(self, response: JSON, question: Question, answer: list[Message], *, is_confidential: bool) -> str | None:
        """Returns why the response was not stored, if it was not."""
        encoded = {
            "question": question.messages,
            "tools": question.tools,
            "kept": question.kept,
            "rewritten": question.rewritten,
        }
        entry = {"response": response, "answer": answer, "conversation": self.conversation}
        entry |= {name: orjson.Fragment(text) for name, text in encoded.items() if text}
        value = dumps(entry)
        if question.items and len(value) + len(question.items) < self.database_limit // LARGEST_SHARE // 2:
            value = dumps(entry | {"input": orjson.Fragment(question.items)})
        if len(value) > self.database_limit // LARGEST_SHARE:
            return "The input is too large for `cache.plugins`."
        if is_confidential:
            if len(value) > MAX_CONFIDENTIAL_BYTES // LARGEST_SHARE:
                return "The input is too large to be kept in memory, and a plugin keeps it off the disk."
            self.confidential[self.scope, response["id"]] = value
            value = dumps({"response": {"model": response.get("model")}})
        return None if self.database.write(self._owner, response["id"], VERSION, value) else _UNWRITABLE

    def get(self, identity: str) -> JSON:
        response: JSON = self._entry(identity)["response"]
        return response

    async def delete(self, identity: str, forget: Callable[[str, list[Message], str], Awaitable[None]]) -> None:
        """`forget` drops the cached states that hold messages. The response goes last, so that a retry can find it."""
        entry = self._entry(identity)
        exchange = entry.get("rewritten", entry["question"]) + entry["answer"]
        try:
            await forget(self.scope, exchange, entry["response"].get("model", ""))
            await erase_conversation(self.database, self.scope, _conversation_of(entry), Place("", RESPONSES, identity))
        except (OSError, sqlite3.Error):
            message = f"It was not deleted. {_UNWRITABLE}"
            raise RequestError(message, status=503, code="storage_failed", retry_after=5) from None
        self.confidential.discard((self.scope, identity))

    def item(self, identity: str, param: str) -> JSON:
        if item := self._item(identity):
            self._count(len(orjson.dumps(item)), invalid(param, "and the references before it exceed `limits.body`"))
            return item
        raise RequestError(f"There is no stored item {identity[:100]!r}.", code="item_not_found", param=param)

    async def history(self, last: str) -> list[Message]:
        """The conversation up to and including a response, without any `instructions`."""
        turns: list[list[Message]] = []
        is_whole = False
        async for entry in self._chain(last):
            turns.append(_messages_of(entry))
            if "tools" in entry:
                self.earlier_tools.insert(0, BroughtTools.read(entry["tools"]))
            self.conversation = _conversation_of(entry)
            is_whole = not _has_parent(entry)
        if not is_whole:
            raise _forgotten(last, "was not stored, or has been forgotten")
        return [message for turn in reversed(turns) for message in turn]

    async def input_items(self, identity: str) -> list[JSON]:
        """Oldest first, with those of the responses that it follows, as far as they are kept."""
        turns: list[list[JSON]] = []
        async for entry in self._chain(identity):
            given = (self._item(item["id"]) if is_reference(item) else item for item in _input_of(entry))
            answer = entry["response"]["output"] if turns else []
            turns.append([*filter(None, given), *answer])
        if not turns:
            raise _missing(identity)
        return [item for turn in reversed(turns) for item in turn]

    async def _chain(self, last: str) -> AsyncIterator[JSON]:
        """A response's entry and those that led to it, newest first, up to any that is gone."""
        too_long = _forgotten(last, "ends a conversation that is longer than a request may be")
        messages = 0
        entry = self._read(last)
        while entry:
            added = _messages_of(entry)
            self._count(len(orjson.dumps(added)), too_long)
            messages += max(len(added), 1)
            if messages > MAX_MESSAGES:
                raise too_long
            yield entry
            entry = self._read(entry["response"]["previous_response_id"]) if _has_parent(entry) else None
            await asyncio.sleep(0)  # There may be thousands, and other streams must go on.

    def _item(self, identity: str) -> JSON | None:
        """An item's id holds its response's."""
        match = _ITEM_ID.fullmatch(identity)
        entry = self._read(f"resp_{match[1]}") if match else None
        if not entry:
            return None
        items = _input_of(entry) if identity.startswith(INPUT_PREFIX) else entry["response"]["output"]
        return next((item for item in items if item.get("id") == identity and not is_reference(item)), None)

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
        raise _missing(identity)

    def _read(self, identity: str) -> JSON | None:
        """A value from the first release had no checksum when it was written, so its shape is checked too."""
        if not identity.isascii():
            return None
        for _, version, value in self.database.read(self._owner, [identity]):
            with contextlib.suppress(orjson.JSONDecodeError):
                entry = orjson.loads(self.confidential.get((self.scope, identity)) or value)
                match entry:
                    case {
                        "response": {"output": list(), "previous_response_id": str() | None},
                        "question": list(),
                        "answer": list(),
                    } if version == VERSION:
                        return dict(entry)
        return None


def _messages_of(entry: JSON) -> list[Message]:
    asked: list[Message] = entry["kept" if "kept" in entry else "question"]
    return [*asked, *entry["answer"]]


def _has_parent(entry: JSON) -> bool:
    return bool(entry["response"]["previous_response_id"]) and "kept" not in entry


def _input_of(entry: JSON) -> list[JSON]:
    return listed(entry.get("input") or items_of(entry["question"]), entry["response"]["id"])


def _conversation_of(entry: JSON) -> str:
    """Releases before 0.2.0 noted none."""
    return str(entry.get("conversation") or entry["response"].get("id"))


def _missing(identity: str) -> RequestError:
    return RequestError(f"There is no response {identity[:100]!r}.", status=404, code="response_not_found")


def _forgotten(identity: str, problem: str) -> RequestError:
    message = f"Previous response {identity[:100]!r} {problem}. Send the conversation in `input` instead."
    return RequestError(message, code="previous_response_not_found", param="previous_response_id")
