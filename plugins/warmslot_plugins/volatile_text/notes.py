"""Stating a request's changing text after the part of the prompt that stays the same.

A note stays where it is for as long as its text does. When the text changes, the old note is gone, as no request
carries it any more. The new one joins the newest message, so that the next change costs only the turns in between.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from warmslot.plugin import Message
from warmslot_plugins.volatile_text.clocks import is_reading
from warmslot_plugins.volatile_text.history import Entry, History, Placement, Value, digest
from warmslot_plugins.volatile_text.texts import set_texts, surround, texts_of

MAX_VALUES = 256
"""In one request. Later ones are left as they are."""
FLEETING = 2
"""A text that has changed on this many turns in a row is expected to change on the next."""
_LABEL_CHARS = 32


class _Mark(NamedTuple):
    """What is remembered of a note."""

    digest: str

    place: str | None
    """None while the text is left where the client put it."""

    changes: int = 0


@dataclass(frozen=True, slots=True)
class _Note:
    text: str
    is_lines: bool
    is_fleeting: bool


class Notes:
    def __init__(self, history: History, before: Placement | None, now: Placement) -> None:
        self._history = history
        self._before = before
        self._now = now
        self._carriers = history.asked or history.entries[-1:]
        self._places = {entry.place: entry for entry in self._carriers}
        self._notes = defaultdict[Entry, list[_Note]](list)
        self._newest: Any = None
        """The content of the newest message, without its notes."""
        self._lead = ""

    def __len__(self) -> int:
        return sum(map(len, self._notes.values()))

    def take_values(self) -> None:
        """Put stand-ins for the values that are likely to vary, and for any other once it has."""
        preamble = set(self._history.preamble)
        numbers = iter(range(1, MAX_VALUES + 1))
        seen = Counter[str]()
        for entry in self._history.entries:
            stand_ins: dict[Value, str] = {}
            for (value, label), number in zip(_labelled(entry), numbers, strict=False):
                name = digest(["" if entry in preamble else entry.place, label])
                seen[name] += 1
                is_likely = _is_likely(value, label, entry, is_preamble=entry in preamble)
                # A number ties the note to its stand-in where the label would not.
                mark = "" if label and seen[name] == 1 else f" #{number}"
                stated = value.text if value.kind == "block" else f"{mark} {label}{value.text}".lstrip()
                if self._add(f"{name}.{seen[name]}", stated, self._carriers[-1] if is_likely else None):
                    stand_ins[value] = "" if value.kind == "block" else f"[see Now{mark}]"
            if stand_ins:
                _replace(entry.message, stand_ins)

    def take_lines(self, notes: dict[str, str], lead: str) -> None:
        """They go ahead of the first question, so that sessions in one folder share them too.

        `lead` opens that message, and is the same in every folder, so it stays first.
        """
        self._lead = lead
        for name, text in notes.items():
            self._add(name, text, self._carriers[-1 if self._before else 0], is_lines=True)

    def write(self) -> list[str]:
        """Add the notes to their messages, and return what was added."""
        self._newest = self._carriers[-1].message.get("content")
        return [text for entry, notes in self._notes.items() for text in self._write(entry, notes)]

    def drop_fleeting(self) -> None:
        newest = self._carriers[-1]
        if any(note.is_fleeting for note in self._notes[newest]):
            newest.message["content"] = self._newest
            self._write(newest, [note for note in self._notes[newest] if not note.is_fleeting])

    def _add(self, name: str, text: str, default: Entry | None, *, is_lines: bool = False) -> bool:
        """Returns whether the text gets a note. With no `default`, it does only once it has changed."""
        mark = _Mark(digest(text), default.place if default else None)
        if self._before and name in self._before.notes:
            mark = self._next_mark(_Mark(*self._before.notes[name]), mark.digest)
        self._now.notes[name] = list(mark)
        if mark.place:
            self._notes[self._places[mark.place]].append(_Note(text, is_lines, mark.changes >= FLEETING))
        return bool(mark.place)

    def _next_mark(self, was: _Mark, text: str) -> _Mark:
        first = self._carriers[0].place
        newest = self._carriers[-1].place
        if was.digest != text:
            return _Mark(text, newest, was.changes + 1)
        if was.changes >= FLEETING:
            return _Mark(text, newest)  # The prefill has left its last place empty.
        is_dropped = was.place is not None and was.place not in self._places
        return _Mark(text, first if is_dropped else was.place)

    def _write(self, entry: Entry, notes: list[_Note]) -> list[str]:
        lines = "\n".join(note.text for note in notes if note.is_lines)
        values = "; ".join(note.text for note in notes if not note.is_lines)
        if values:
            values = f"[Now: {values}]"
        before = ""
        after = [lines, values]
        if lines and entry is self._carriers[0] and entry.role == "user":
            before = f"{lines}\n\n"
            after = [values]
        if before and self._lead:
            entry.message["content"] = entry.message["content"].removeprefix(self._lead)
            before = self._lead + before
        surround(entry.message, before, "".join(f"\n\n{text}" for text in after if text))
        return [text for text in (lines, values) if text]


def _is_likely(value: Value, label: str, entry: Entry, *, is_preamble: bool) -> bool:
    """Whether taking it out at first sight pays: other conversations may share all that comes before a reply."""
    if value.kind == "clock":
        return is_preamble and is_reading(label, value.text)
    return is_preamble or (value.kind == "pattern" and entry.role == "user" and not entry.after)


def _labelled(entry: Entry) -> Iterator[tuple[Value, str]]:
    """Each value with what says what it is: a block's tag, or the few words before it."""
    texts = texts_of(entry.message)
    ends = dict[int, int]()
    for value in entry.values:
        start = max(value.start - _LABEL_CHARS, ends.get(value.part, 0))
        ends[value.part] = value.end
        clause = re.split(r"[.!?] |\n", texts[value.part][start : value.start])[-1]
        words = " ".join(clause.split()[-3:])
        label = f"{words} " if words and clause.endswith(" ") else words
        yield value, value.text.rpartition("</")[2] if value.kind == "block" else label


def _replace(message: Message, stand_ins: dict[Value, str]) -> None:
    texts = texts_of(message)
    for value, stand_in in reversed(stand_ins.items()):
        before = texts[value.part][: value.start]
        after = texts[value.part][value.end :]
        if not stand_in:
            # Its whitespace goes too, so that the text is the same as in a prompt that has no such block.
            if before.strip():
                before = before.rstrip()
            else:
                after = after.lstrip()
        texts[value.part] = before + stand_in + after
    set_texts(message, texts)
