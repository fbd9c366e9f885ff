"""Recognising a conversation by the replies that it holds, with no conversation id."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmslot.plugin.equivalence import digest, meaning
from warmslot.plugin.messages import JSON, Message, reasoning_of, text_of
from warmslot.plugin.reply import Turn
from warmslot.plugin.storage import Storage

MAX_RIVALS = 4


@dataclass(frozen=True, slots=True)
class RememberedTurn:
    index: int
    """Where the reply stands in the history."""

    data: Any
    """What was passed to `remember`."""


@dataclass(frozen=True, slots=True)
class Thread:
    """What is remembered of one history."""

    turns: list[RememberedTurn]
    """The earlier turns of the one conversation that matches, oldest first."""

    _scope: str
    _key: str
    _parent: str | None


class ConversationMemory:
    """Ties data to a reply, and finds it again in any later history that means the same.

    Histories mean the same despite a trimmed reply, dropped or renamed reasoning, respelled arguments and
    JSON results, new ids, and parts against a string. Many people may share a scope, so where two remembered
    conversations look alike from outside, neither is recalled until a later reply tells them apart.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def recall(self, scope: str, messages: Sequence[Message]) -> Thread:
        key = ""
        replies: dict[str, int] = {}
        call_numbers: dict[str, int] = {}
        for index, message in enumerate(messages):
            key = digest([key, meaning(message, call_numbers)])
            # A last assistant message is a prefill, to be continued just as it was sent.
            if message["role"] == "assistant" and index < len(messages) - 1:
                replies[key] = index

        stored = self._storage.get_many(scope, list(replies))
        lines: dict[str | None, _Line] = {}
        chosen: _Line | None = None
        for reply_key, index in replies.items():
            rivals = [one for one in stored.get(reply_key, ()) if one["parent"] is None or one["parent"] in lines]
            rivals = _possible(rivals, messages[index])
            for entry in rivals:
                lines[entry["id"]] = _Line(index, entry, lines.get(entry["parent"]))
            if len(rivals) == 1 and not rivals[0].get("crowded"):
                chosen = lines[rivals[0]["id"]]
        return Thread(chosen.turns() if chosen else [], scope, key, chosen.entry["id"] if chosen else None)

    @staticmethod
    def reply_of(turn: Turn) -> Message:
        """The turn's reply as a client will send it back: with the assistant prefill that it continues."""
        message, last = turn.reply.message, turn.request.messages[-1]
        if last["role"] == "assistant":
            raw = _solid(turn.reply.raw or "")
            for name, given in (("content", text_of(last)), ("reasoning_content", reasoning_of(last))):
                text = message.get(name, "")
                is_echoed = _solid(text).startswith(_solid(given)) and _solid(text) not in raw
                if given and not is_echoed:
                    message[name] = given + text
        return message

    def remember(self, thread: Thread, reply: Message, data: Any, *, private: Any = None) -> None:
        """Tie JSON `data` to the reply that followed the thread's history.

        `private` is whatever in `data` a look-alike conversation must not get. The reply's reasoning always
        counts as private.
        """
        key = digest([thread._key, meaning(reply, {})])
        reasoning = digest(reasoning_of(reply).strip())
        identity = digest([key, thread._parent, reasoning, private])
        entry = {"id": identity, "parent": thread._parent, "reasoning": reasoning, "data": data}
        entry["calls"] = _call_ids(reply)
        rivals = [rival for rival in self._storage.get(thread._scope, key) or () if rival["id"] != identity]
        if len(rivals) >= MAX_RIVALS:
            # Some rival is about to be forgotten, so no survivor may ever pass for the only one.
            rivals, entry = [{**rival, "crowded": True} for rival in rivals[1:]], {**entry, "crowded": True}
        self._storage.put(thread._scope, key, [*rivals, entry])


@dataclass(slots=True)
class _Line:
    """A stored turn that the history may hold, and the turns that led to it."""

    index: int
    entry: JSON
    earlier: "_Line | None"

    def turns(self) -> list[RememberedTurn]:
        turns: list[RememberedTurn] = []
        line: _Line | None = self
        while line:
            turns.append(RememberedTurn(line.index, line.entry["data"]))
            line = line.earlier
        return turns[::-1]


def _possible(entries: Sequence[JSON], reply: Message) -> list[JSON]:
    """The entries whose reasoning is the client's, if it sent any."""
    sent = reasoning_of(reply).strip()
    possible = [entry for entry in entries if not sent or entry["reasoning"] == digest(sent)]
    # The server makes up call ids at random, so they tell rivals apart if the client has kept them.
    ids = _call_ids(reply)
    return [entry for entry in possible if ids and entry["calls"] == ids] or possible


def _solid(text: str) -> str:
    return "".join(text.split())


def _call_ids(reply: Message) -> list[str | None]:
    return [call.get("id") for call in reply.get("tool_calls") or ()]
