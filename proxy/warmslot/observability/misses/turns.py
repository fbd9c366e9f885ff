"""Recent turns: what each left in its slot, what was asked, and what has become of that state since."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import orjson

from warmslot.pipeline.json_list import dumps_to_keep
from warmslot.plugin import JSON, Message, Reply, Request, listed_tools
from warmslot.prefix.prefix import Point, Prefix, Selector
from warmslot.prefix.recent import RecentTexts
from warmslot.prompts.media import Media
from warmslot.scheduler.state import Slot

MAX_CHECKPOINTS = 128
TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "tool_choice", "response_format")
_OVERHEAD_BYTES = 2048

Fate: TypeAlias = Literal["save", "save_skipped", "save_no_room", "save_failed", "erased"]


@dataclass(slots=True, eq=False)
class PastTurn:
    content: Prefix
    slot: Slot
    prompt_tokens: int

    encoded: bytes
    """Its request's `outline`, and its reply. As JSON, they are measured, and safe from later changes."""

    fate: Fate | None = None

    dropped: tuple[Point, ...] = ()
    """The last checkpoints that its conversation once had, ahead of those that it has."""

    def decode(self) -> tuple[JSON, Message]:
        body, reply = orjson.loads(self.encoded)
        return body, reply


def outline(request: Request) -> JSON:
    """What decides a chat's prompt, with each image or sound reduced to its name. The messages are copies."""
    tags = iter(Media.of(request.body).tags)

    def light(parts: list[JSON]) -> list[JSON]:
        return [part if part["type"] == "text" else {"type": part["type"], "tag": next(tags)} for part in parts]

    messages = [
        one | {"content": light(one["content"])} if isinstance(one.get("content"), list) else dict(one)
        for one in request.messages
    ]
    options = {name: request.body.get(name) for name in TEMPLATE_FIELDS}
    return options | {"tools": listed_tools(request.body) or None, "messages": messages}


def _dropped(past: PastTurn, content: Prefix) -> tuple[Point, ...]:
    oldest = content.checkpoints[0].tokens if content.checkpoints else 0
    dropped = [point for point in (*past.dropped, *past.content.checkpoints) if point.tokens < oldest]
    return tuple(dropped[-MAX_CHECKPOINTS:])


class PastTurns:
    """A turn goes when its conversation has gone on, as the next one holds all its text."""

    def __init__(self) -> None:
        self._recent = RecentTexts[PastTurn]()

    def __iter__(self) -> Iterator[PastTurn]:
        """Newest first."""
        return iter(self._recent)

    def add(self, asked: JSON, reply: Reply, content: Prefix, slot: Slot, before: PastTurn | None) -> PastTurn:
        past = PastTurn(content, slot, reply.prompt_tokens, dumps_to_keep([asked, reply.message]))
        if before and content.continues(before.content):
            self._recent.discard(before)
            past.dropped = _dropped(before, content)
        self._put(past)
        return past

    def rewrite(self, past: PastTurn, content: Prefix) -> None:
        """An idle prefill has put this in its place."""
        if past in self._recent:
            self._recent.discard(past)
            past.dropped = _dropped(past, content)
            past.content = content
            past.prompt_tokens = content.tokens
            self._put(past)

    def nearest(self, content: Prefix) -> tuple[int, PastTurn | None]:
        """The one that starts most like `content`, with the bytes shared."""
        return next(iter(self._recent.index.nearest(content, 1)), (0, None))

    def behind(self, held: Prefix) -> PastTurn | None:
        """The turn whose history a slot or a snapshot holds, or holds the start of."""
        shared, past = self.nearest(held)
        return past if past and shared >= min(held.history_length, past.content.history_length) else None

    def note(self, content: Prefix, fate: Fate) -> None:
        past = self.behind(content)
        if past and len(content.text) >= past.content.history_length:
            past.fate = fate

    def remove(self, which: Selector) -> None:
        self._recent.forget(which)

    def _put(self, past: PastTurn) -> None:
        self._recent.add(past, past.content, overhead=_OVERHEAD_BYTES + len(past.encoded))
