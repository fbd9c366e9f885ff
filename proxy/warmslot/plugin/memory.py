"""Recognising a conversation by the replies that it holds, with no conversation id."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmslot.plugin.equivalence import digest, meaning
from warmslot.plugin.messages import JSON, Message, listed_tools, reasoning_of, text_of
from warmslot.plugin.reply import Turn
from warmslot.plugin.request import Request
from warmslot.plugin.storage import Storage

MAX_RIVALS = 4
LONG_REPLY_CHARS = 160
"""A shorter reply may be a greeting that many people get."""
QUICK_MESSAGES = 256
QUICK_CHARS = 256 * 1024

# llama-server draws 32 characters. The ids that some models write themselves are short, or hold the tool's name.
_RANDOM_ID = re.compile(r"(?:[a-z]+_)?[A-Za-z0-9]{20,}")
_OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "documents")


@dataclass(frozen=True, slots=True)
class RememberedTurn:
    index: int
    """Where the reply stands in the history."""

    data: Any
    """What was passed to `remember`."""

    is_proved: bool = False
    """Whether the turn is this conversation's beyond doubt.

    If not, it may be a stranger's who opened alike: put none of its text in a prompt that does not hold it already.
    """


@dataclass(frozen=True, slots=True)
class Thread:
    """What is remembered of one history."""

    turns: list[RememberedTurn]
    """The earlier turns of the one conversation that matches, oldest first."""

    _scope: str
    _key: str
    _parent: str | None
    _setting: str
    _thoughts: str


class ConversationMemory:
    """Ties data to a reply, and finds it again in any later history that means the same.

    Histories mean the same despite a trimmed reply, dropped or renamed reasoning, respelled arguments, new ids,
    and parts against a string. Many people may share a scope, so where two remembered conversations look alike
    from outside, neither is recalled until a later reply tells them apart. One match proves nothing either, as the
    other may have been forgotten: see `RememberedTurn.is_proved`.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    async def recall_for(self, request: Request, messages: Sequence[Message] | None = None) -> Thread:
        """What is remembered of the request's history, or of `messages` in its place.

        Turns are proved from the first reply that no other conversation could hold: a long one, or one with the
        server's random call ids. The tools, the template's variables and `user` must be the same as well.
        """
        if messages is None:
            messages = request.messages
        if _is_quick_to_hash(messages):
            keys = _Keys.of(messages, request.body)
        else:
            keys = await asyncio.to_thread(_Keys.of, messages, request.body)
        return self._find(request.scope, keys)

    def _find(self, scope: str, keys: "_Keys") -> Thread:
        stored = self._storage.get_many(scope, list(keys.replies))
        lines: dict[str | None, _Line] = {}
        chosen: _Line | None = None
        for key, reply in keys.replies.items():
            rivals = [one for one in stored.get(key, ()) if one["parent"] is None or one["parent"] in lines]
            rivals = reply.possible(rivals, keys.setting)
            for entry in rivals:
                earlier = lines.get(entry["parent"])
                is_unique = (earlier is not None and earlier.is_proved) or reply.proves(entry)
                is_proved = is_unique and entry.get("setting") == keys.setting
                lines[entry["id"]] = _Line(reply.index, entry, is_proved, earlier)
            if len(rivals) == 1 and (not rivals[0].get("crowded") or reply.has_ids_of(rivals[0])):
                chosen = lines[rivals[0]["id"]]
        turns = chosen.turns() if chosen else []
        parent = chosen.entry["id"] if chosen else None
        return Thread(turns, scope, keys.whole, parent, keys.setting, keys.thoughts)

    @staticmethod
    def reply_of(turn: Turn) -> Message:
        """The turn's reply as a client will send it back: with the assistant prefill that it continues."""
        message = turn.reply.message
        last = turn.request.messages[-1]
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
        entry: JSON = {"parent": thread._parent, "setting": thread._setting, "thoughts": thread._thoughts}
        reasoning = reasoning_of(reply).strip()
        ids = _call_ids(reply)
        # Equal replies share an entry, unless each needs its own ids as the proof for its reasoning.
        identity = digest([key, entry, private, reasoning and [reasoning, ids]])
        entry |= {"id": identity, "reasoning": digest(reasoning), "calls": ids, "data": data}
        rivals = [rival for rival in self._storage.get(thread._scope, key) or () if rival["id"] != identity]
        if len(rivals) >= MAX_RIVALS:
            # Some rival is about to be forgotten, so no survivor may ever pass for the only one.
            rivals = [rival | {"crowded": True} for rival in rivals[1:]]
            entry["crowded"] = True
        self._storage.put(thread._scope, key, [*rivals, entry])


@dataclass(frozen=True, slots=True)
class _SentReply:
    """A reply as the client sent it back."""

    index: int
    ids: list[str | None]
    is_long: bool

    reasoning: str | None
    thoughts: str
    """Digests of its own reasoning, if it has any, and of all that the history holds before it."""

    def possible(self, entries: Sequence[JSON], setting: str) -> list[JSON]:
        """The entries that it may be. Ids and the setting tell rivals apart, unless the client has changed them."""
        entries = [entry for entry in entries if self.reasoning in (None, entry["reasoning"])]
        entries = [entry for entry in entries if self.ids and entry["calls"] == self.ids] or entries
        return [entry for entry in entries if entry.get("setting") == setting] or entries

    def has_ids_of(self, entry: JSON) -> bool:
        return _are_random(self.ids) and self.ids == entry["calls"]

    def proves(self, entry: JSON) -> bool:
        if _are_random(self.ids):
            return self.has_ids_of(entry)
        return self.is_long and self.thoughts == entry.get("thoughts")


@dataclass(frozen=True, slots=True)
class _Keys:
    """A chain of digests over what each message means. They are stored, so they must never change."""

    whole: str
    thoughts: str
    replies: dict[str, _SentReply]

    setting: str
    """A digest of what the model read beside the messages, and of whom the client says that it asks for."""

    @classmethod
    def of(cls, messages: Sequence[Message], body: JSON) -> "_Keys":
        key = thoughts = ""
        replies: dict[str, _SentReply] = {}
        call_numbers: dict[str, int] = {}
        for index, message in enumerate(messages):
            key = digest([key, meaning(message, call_numbers)])
            # A last assistant message is a prefill, to be continued just as it was sent.
            if message["role"] == "assistant" and index < len(messages) - 1:
                sent = reasoning_of(message).strip()
                reasoning = digest(sent) if sent else None
                replies[key] = _SentReply(index, _call_ids(message), _is_long(message), reasoning, thoughts)
                if reasoning:
                    thoughts = digest([thoughts, reasoning])
        return cls(key, thoughts, replies, _setting(body))


@dataclass(slots=True)
class _Line:
    """A stored turn that the history may hold, and the turns that led to it."""

    index: int
    entry: JSON
    is_proved: bool
    earlier: "_Line | None"

    def turns(self) -> list[RememberedTurn]:
        turns: list[RememberedTurn] = []
        line: _Line | None = self
        while line:
            turns.append(RememberedTurn(line.index, line.entry["data"], line.is_proved))
            line = line.earlier
        return turns[::-1]


def _is_quick_to_hash(messages: Sequence[Message]) -> bool:
    """A short chat of plain text is hashed in about the time that it takes to hand it to a thread."""
    if len(messages) > QUICK_MESSAGES:
        return False
    is_plain = all(isinstance(one.get("content"), str) and not one.get("tool_calls") for one in messages)
    return is_plain and sum(len(one["content"]) for one in messages) <= QUICK_CHARS


def _setting(body: JSON) -> str:
    # A switch such as `enable_thinking` holds no text, and clients flip it from turn to turn.
    variables = {name: one for name, one in (body.get("chat_template_kwargs") or {}).items() if type(one) is not bool}
    return digest([sorted(map(digest, listed_tools(body))), variables, *map(body.get, _OWNER_FIELDS)])


def _is_long(reply: Message) -> bool:
    arguments = (str(call["function"].get("arguments")) for call in reply.get("tool_calls") or ())
    return len(text_of(reply).strip()) + sum(map(len, arguments)) >= LONG_REPLY_CHARS


def _are_random(ids: list[str | None]) -> bool:
    return bool(ids) and all(_RANDOM_ID.fullmatch(one or "") for one in ids)


def _solid(text: str) -> str:
    return "".join(text.split())


def _call_ids(reply: Message) -> list[str | None]:
    return [call.get("id") for call in reply.get("tool_calls") or ()]
