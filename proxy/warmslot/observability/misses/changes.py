"""Naming what changed between two requests whose prompts part."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from warmslot.observability.advice import NO_REMEDY
from warmslot.observability.misses.alignment import Strictness, rejoined
from warmslot.observability.misses.turns import TEMPLATE_FIELDS
from warmslot.plugin import JSON, Message, preamble_of, reasoning_of, text_of
from warmslot.text import common_length

SHORT_CHARS = 256
"""A system prompt this short may be all clock, and so tells nothing about whose it is."""
QUOTED_CHARS = 64

_MEDIA_WORDS = {"image_url": "image", "input_audio": "recording"}
_ANY_SHARED_TEXT = Strictness(shortest=24, gap_cost=0)
_SHOWN_REASONING = re.compile(r"\s*<(think[\w-]*)>.*?</\1>", re.DOTALL)
"""Some clients put the reasoning in front of the reply, in tags of their own."""


class Cause(NamedTuple):
    word: str
    detail: str
    remedy: str = NO_REMEDY

    is_cosmetic: bool = False
    """Whether only the spelling of the request changed."""


@dataclass
class Chats:
    """The outlines of two chat requests, and the reply to the first."""

    earlier: JSON
    reply: Message
    later: JSON

    @functools.cached_property
    def _old(self) -> list[Any]:
        return list(map(_exact, [*self.earlier["messages"], self.reply]))

    @functools.cached_property
    def _new(self) -> list[Any]:
        return list(map(_exact, self.later["messages"]))

    def goes_on(self, *, opens_alike: bool) -> bool:
        """Whether the later is a further turn of the same conversation, going by the last question and its reply."""
        are_kept = [message in self._new[:-1] for message in self._old[-2:]]
        return any(are_kept) if opens_alike else all(are_kept)

    @property
    def is_side_request(self) -> bool:
        """Whether it only speaks of the conversation: it has a system prompt of its own, or quotes the reply."""
        old = _instructions(self.earlier)
        new = _instructions(self.later)
        shared = common_length(old, new) + sum(map(len, rejoined(old, new, _ANY_SHARED_TEXT)))
        longest = max(len(old), len(new))
        if longest > SHORT_CHARS and 4 * shared < longest:
            return True
        said = text_of(self.reply).strip()[:QUOTED_CHARS]
        roles = {message["role"] for message in self.later["messages"] if said in text_of(message)}
        return len(said) == QUOTED_CHARS and roles == {"user"}

    @property
    def first_change(self) -> int | None:
        pairs = enumerate(zip(self._old, self._new, strict=False))
        return next((index for index, (old, new) in pairs if old != new), None)

    def cause(self, *, keeps_history: bool) -> Cause:
        """In the order in which most templates write them: system prompt, tools, messages."""
        index = self.first_change
        if index is not None and index < max(len(_preamble(self.earlier)), len(_preamble(self.later))):
            return self._message(index)
        if tools := self._tools():
            return tools
        if index is not None:
            return self._message(index)
        for name in TEMPLATE_FIELDS:
            if self.earlier[name] != self.later[name]:
                return Cause("options", f"`{name}` changed", f"have the client send the same `{name}` on each turn")
        if not keeps_history:
            detail = "the template rewrites earlier turns (old reasoning, a date, or text that it moves)"
            return Cause("template", detail)
        if reasoning_of(self.reply):
            return Cause("template", "the template drops the last reply's reasoning")
        return Cause("template", "the template respells the last reply", is_cosmetic=True)

    def _message(self, index: int) -> Cause:
        old = self._old[index:]
        new = self._new[index:]
        message = self.later["messages"][index]
        if len(old) == 1 and _visible(message) == _visible(self.reply):
            detail = f"message {index} (the last reply) came back respelled or without its reasoning"
            return Cause("reply", detail, is_cosmetic=True)
        if new[0] in old and old[0] in new:
            return Cause(
                "message", f"message {index} ({old[0][0][:20]}) has moved to place {index + new.index(old[0])}"
            )
        if new[0] in old:
            count = old.index(new[0])
            gone = f"message {index} was" if count == 1 else f"messages {index} to {index + count - 1} were"
            return Cause("message", f"{gone} dropped")
        if kind := _media_behind_a_change(old[0], new[0]):
            detail = f"message {index} ({message['role'][:20]}) changed in front of its {kind}"
            return Cause("message", detail, f"put the {kind} first, and the question after it")
        return Cause("message", f"message {index} ({message['role'][:20]}) {'is new' if old[0] in new else 'changed'}")

    def _tools(self) -> Cause | None:
        if orjson.dumps(self.earlier["tools"] or []) == orjson.dumps(self.later["tools"] or []):
            return None
        old = _tools_by_name(self.earlier)
        new = _tools_by_name(self.later)
        name = next((name for name in old | new if old.get(name) != new.get(name)), None)
        if name is None:
            return Cause("tools", "the tools are in another order", is_cosmetic=True)
        how = "was added" if name not in old else "changed" if name in new else "is gone"
        return Cause("tools", f"tool {name[:64]!r} {how}", "have the client send the same tools on each turn")


def _tools_by_name(body: JSON) -> dict[str, JSON]:
    return {tool["function"]["name"]: tool for tool in body["tools"] or ()}


def _preamble(body: JSON) -> list[Message]:
    return preamble_of(body["messages"])


def _instructions(body: JSON) -> bytes:
    return "\n".join(map(text_of, _preamble(body))).encode()


def _exact(message: Message) -> tuple[Any, ...]:
    """Last come its media, each with the text in front of it."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    media = [(part, text_of({"content": parts[:place]})) for place, part in enumerate(parts) if part["type"] != "text"]
    return message["role"], text_of(message), reasoning_of(message), calls, media


def _media_behind_a_change(old: tuple[Any, ...], new: tuple[Any, ...]) -> str | None:
    """The word for the first image or clip of two messages, if it is the same, but has other text in front of it."""
    if not (old[-1] and new[-1]):
        return None
    old_part, old_lead = old[-1][0]
    new_part, new_lead = new[-1][0]
    return _MEDIA_WORDS.get(new_part["type"], "video") if old_part == new_part and old_lead != new_lead else None


def _visible(message: Message) -> tuple[Any, ...]:
    """What survives the things that clients commonly do to a reply."""
    text = text_of(message)
    shown = _SHOWN_REASONING.match(text)
    names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
    return message["role"], text[shown.end() if shown else 0 :].strip(), names
