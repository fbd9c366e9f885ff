"""A history with a name for each place in it, by which a turn finds where the last one put things."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import orjson
from xxhash import xxh3_64_hexdigest

from warmslot.plugin import SYSTEM_ROLES, Message, Storage, has_media, text_of
from warmslot_plugins.volatile_text.scanner import Kind, Scanner
from warmslot_plugins.volatile_text.texts import texts_of

REQUEST_SECONDS = 2
MAX_CHARS_A_TOKEN = 32
"""A text longer than this for each token of the context will be refused or trimmed, so it is not searched."""
MAX_LOOK_ALIKES = 8
LOOK_BACK = 256
_KEYS_A_READ = 8


def digest(value: Any) -> str:
    """Equal digests only ever choose a place for a request's own text, so a collision can reveal nothing."""
    return xxh3_64_hexdigest(orjson.dumps(value))


@dataclass(frozen=True, slots=True)
class Value:
    """Changing text, found in one of a message's texts."""

    part: int
    start: int
    end: int
    kind: Kind
    text: str


@dataclass(slots=True, eq=False)
class Entry:
    message: Message
    values: list[Value]
    is_unscanned: bool

    steady: str
    """A digest of the message without its values."""

    after: str = ""
    """The place of the last reply before it."""

    place: str = ""
    """It depends on the message and that reply alone, so it lasts when the client drops older turns."""

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @classmethod
    def of(cls, message: Message, scanner: Scanner, longest: int, deadline: float) -> Self:
        role = message["role"]
        values = list[Value]()
        is_unscanned = False
        steady = [digest(call["function"]) for call in message.get("tool_calls") or ()]
        for part, text in enumerate(texts_of(message)):
            if len(text) > longest:
                steady.append(str(len(text)))
                continue
            # A date that a user typed is the user's to edit.
            spans = [] if role == "assistant" else scanner.scan(text, clocks=role in SYSTEM_ROLES, deadline=deadline)
            is_unscanned |= spans is None
            found = [Value(part, *span, text[span.start : span.end]) for span in spans or ()]
            edges = [0, *(edge for value in found for edge in (value.start, value.end)), len(text)]
            steady += (text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
            values += found
        return cls(message, values, is_unscanned, digest([role, "".join(steady)]))


@dataclass(slots=True)
class Placement:
    """Where one turn put things. It holds digests and whitespace, and no text."""

    signature: list[str]
    """Digests of the system messages and the values, to tell conversations that open alike."""

    layout: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    messages: dict[str, Any] = field(default_factory=dict)
    reminders: dict[str, Any] = field(default_factory=dict)


@dataclass
class History:
    entries: list[Entry]
    signature: list[str]

    asked: list[Entry]
    """The users' messages and the tools' results, in the client's order."""

    @classmethod
    def of(cls, messages: list[Message], scanner: Scanner, context: int) -> Self:
        deadline = time.monotonic() + REQUEST_SECONDS
        entries = [Entry.of(message, scanner, MAX_CHARS_A_TOKEN * context, deadline) for message in messages]
        reply = ""
        seen = Counter[str]()
        for entry in entries:
            name = entry.steady if entry.role == "assistant" else digest([reply, entry.steady])
            seen[name] += 1
            entry.after = reply
            entry.place = f"{name}.{seen[name]}"
            reply = entry.place if entry.role == "assistant" else reply
        history = cls(entries, [], [entry for entry in entries if entry.role not in ("assistant", *SYSTEM_ROLES)])
        marks = itertools.chain(
            (digest(texts_of(entry.message)) for entry in history.preamble),
            (digest(value.text) for entry in entries for value in entry.values),
        )
        history.signature += itertools.islice(marks, 32)
        return history

    @property
    def preamble(self) -> list[Entry]:
        return list(itertools.takewhile(lambda entry: entry.role in SYSTEM_ROLES, self.entries))

    def preamble_text(self) -> str:
        """Empty if the preamble holds more than text."""
        messages = [entry.message for entry in self.preamble]
        return "" if any(map(has_media, messages)) else "\n\n".join(map(text_of, messages))

    def set_preamble(self, text: str) -> None:
        """Its messages become one."""
        self.entries[0].message["content"] = text
        del self.entries[1 : len(self.preamble)]

    def last_placement(self, storage: Storage, scope: str) -> Placement | None:
        """That of the latest turn which this history continues."""
        places = [entry.place for entry in reversed(self.asked[-LOOK_BACK:-1]) if entry.after != self.asked[-1].after]
        for start in range(0, len(places), _KEYS_A_READ):
            some = places[start : start + _KEYS_A_READ]
            stored = storage.get_many(scope, some)
            alike = next(filter(None, map(stored.get, some)), None)
            if alike:
                return Placement(**max(alike, key=lambda one: len({*one["signature"]} & {*self.signature})))
        return None

    def remember(self, storage: Storage, scope: str, placement: Placement) -> None:
        if self.asked:
            key = self.asked[-1].place
            others = [one for one in storage.get(scope, key) or () if one["signature"] != placement.signature]
            storage.put(scope, key, [placement, *others][:MAX_LOOK_ALIKES])
