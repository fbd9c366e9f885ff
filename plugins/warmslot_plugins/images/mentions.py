"""A chat keeps the picture that it began with, although its URL may show another by now."""

from dataclasses import dataclass, replace
from typing import Self

from warmslot.plugin import Message, Request, ScopedCache, Turn, text_of
from warmslot_plugins.images.cache import MediaCache
from warmslot_plugins.images.forms import Place

MAX_KEYS = 30_000


@dataclass(frozen=True, slots=True)
class Mention:
    """A URL at its place in a chat. Chats that open alike are told apart by the model's reply to it."""

    scope: str
    subject: int
    """A hash of the URL and of its message's text."""

    index: int
    reply: str | None
    """None until the model has answered it."""

    @classmethod
    def of(cls, place: Place, request: Request) -> Self | None:
        messages = request.messages
        if place.message is None:
            return None
        message = messages[place.message]
        subject = hash((place.source.data, place.source.clip, text_of(message), message.get("tool_call_id")))
        later = messages[place.message + 1 : -1]  # An assistant's last message is a prefill.
        reply = next((_gist(one) for one in later if one["role"] == "assistant"), None)
        return cls(request.scope, subject, place.message, reply)

    @property
    def keys(self) -> list[tuple[str, int]]:
        """The most telling first. A client may have dropped earlier messages, or have edited the reply."""
        marks = [(self.index, self.reply), (None, self.reply), (self.index, None)]
        return [(self.scope, hash((self.subject, mark))) for mark in marks]


class Shown:
    """What each mention showed the model."""

    def __init__(self, cache: MediaCache) -> None:
        self._cache = cache
        self._names = ScopedCache[tuple[str, int], bytes](MAX_KEYS)

    def find(self, mention: Mention) -> str | None:
        """What the model saw when it answered."""
        if mention.reply is None:
            return None
        name = next(filter(None, map(self._names.get, mention.keys)), None)
        return self._cache.find((mention.scope, name)) if name else None

    def add(self, mention: Mention, media: str, request: Request) -> None:
        name = b"shown %d" % hash(media)
        self._cache.keep((mention.scope, name), media)
        self._file(mention, name)
        if mention.reply is None:
            request.state.setdefault(self, []).append((mention, name))

    def answered(self, turn: Turn) -> None:
        for mention, name in turn.request.state.get(self, ()):
            self._file(replace(mention, reply=_gist(turn.reply.message)), name)

    def _file(self, mention: Mention, name: bytes) -> None:
        for key in mention.keys:
            self._names[key] = name


def _gist(reply: Message) -> str:
    calls = reply.get("tool_calls") or ()
    return text_of(reply).strip() + "".join(call.get("id", "") for call in calls)
