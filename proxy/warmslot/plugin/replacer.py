"""Replacing text in a reply, wherever the stream happens to be cut."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Self, TypeAlias

import regex

from warmslot.plugin.reply import BufferingWatcher, Delta

MAX_HELD_CHARS = 1024
CONTEXT_CHARS = 64
"""How far a pattern can look behind a match."""

_CONTENT = "content"
_REASONING = "reasoning"
_Place: TypeAlias = str | int
"""The content, the reasoning, or the arguments of the call with this index."""

_HIGH_HALF = r"\\ud[89ab][0-9a-f]{2}"
_JSON_UNIT = re.compile(
    rf"""(?P<cut> (?:{_HIGH_HALF})? (?:\\(?:u[0-9a-f]{{0,3}})?)? \Z )
    | (?P<escape> {_HIGH_HALF}\\ud[c-f][0-9a-f]{{2}} | \\u[0-9a-f]{{4}} | \\(?-i:["\\/bfnrt]) )
    | " | \\ | [^"\\]+""",
    re.VERBOSE | re.IGNORECASE,
)


class Replacer(BufferingWatcher):
    """A watcher that replaces a pattern in the content, the reasoning, and the names and arguments of calls.

    It holds back only what may be the start of a match, and at most 1,024 characters.
    """

    decodes_arguments = True
    """Whether the pattern meets each string of the arguments decoded. If not, it meets their JSON as it is spelled."""

    def __init__(self, pattern: str | re.Pattern[str], replacement: str | Callable[[str], str]) -> None:
        """`replacement` is plain text, or a function of the text that matched."""
        source = pattern if isinstance(pattern, str) else pattern.pattern
        flags = 0 if isinstance(pattern, str) else _flags_of(pattern)
        self._pattern = regex.compile(source, flags)
        # This never matches in full. It matches in part wherever more text could change what `pattern` finds.
        comment_end = "\n" if self._pattern.flags & regex.VERBOSE else ""
        self._undecided = regex.compile(f"(?:{source}{comment_end})(?s:.)(*FAIL)", flags)
        self._replace = replacement if callable(replacement) else lambda _: replacement
        self._place: _Place = _CONTENT
        self._text: _Text | _Arguments = self._new_text()

    @classmethod
    def of(cls, replacements: Mapping[str, str]) -> Self:
        """One that replaces each of these texts. Of two that start alike, the longer wins."""
        texts = sorted(filter(None, replacements), key=len, reverse=True)
        return cls("|".join(map(regex.escape, texts)) or "(*FAIL)", replacements.__getitem__)

    def __call__(self, delta: Delta) -> None:
        passed: dict[_Place, str] = {}
        functions = [(call["index"], call["function"]) for call in delta.tool_calls if "function" in call]
        self._take(_REASONING, delta.reasoning, passed)
        self._take(_CONTENT, delta.content, passed)
        for index, function in functions:
            if function.get("name") and index != self._place:
                self._release(passed)
            self._take(index, function.get("arguments") or "", passed)
        if delta.finish_reason:
            self._release(passed)

        delta.reasoning = passed.pop(_REASONING, "")
        delta.content = passed.pop(_CONTENT, "")
        for index, function in functions:
            if function.get("name"):
                function["name"] = self._new_text().feed(function["name"], is_last=True)
            if "arguments" in function:
                function["arguments"] = passed.pop(index, "")
        if ends := [{"index": index, "function": {"arguments": text}} for index, text in passed.items() if text]:
            delta.tool_calls = [*ends, *delta.tool_calls]

    def _take(self, place: _Place, piece: str, passed: dict[_Place, str]) -> None:
        if not piece:
            return
        if place != self._place:
            self._release(passed)
            self._place = place
            is_json = isinstance(place, int) and self.decodes_arguments
            self._text = _Arguments(self._new_text()) if is_json else self._new_text()
        passed[place] = passed.get(place, "") + self._text.feed(piece)

    def _release(self, passed: dict[_Place, str]) -> None:
        passed[self._place] = passed.get(self._place, "") + self._text.feed("", is_last=True)

    def _new_text(self) -> "_Text":
        return _Text(self._pattern, self._undecided, self._replace)


class _Text:
    """One text, which comes in pieces."""

    def __init__(
        self, pattern: regex.Pattern[str], undecided: regex.Pattern[str], replace: Callable[[str], str]
    ) -> None:
        self._pattern = pattern
        self._undecided = undecided
        self._replace = replace
        self._before = ""
        self._held = ""

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        return "".join(new for _, new in self.parts(piece, is_last=is_last))

    def parts(self, piece: str, *, is_last: bool = False) -> Iterator[tuple[str, str]]:
        """The stretches that are now decided, each as it was and as it is to be."""
        text = self._before + self._held + piece
        done = len(self._before)
        end = len(text) if is_last else self._decided_until(text, done)
        for match in self._pattern.finditer(text, done):
            if match.start() >= end:
                break
            if match[0]:
                yield text[done : match.start()], text[done : match.start()]
                yield match[0], self._replace(match[0])
                done = match.end()
            if done > end:
                end = self._decided_until(text, done)
        yield text[done:end], text[done:end]
        self._before = "" if is_last else text[:end][-CONTEXT_CHARS:]
        self._held = text[end:]

    def _decided_until(self, text: str, start: int) -> int:
        undecided = self._undecided.search(text, max(start, len(text) - MAX_HELD_CHARS), partial=True)
        return undecided.start() if undecided else len(text)


class _Arguments:
    """JSON, which comes in pieces. Each string is a text of its own, and what is not replaced keeps its spelling."""

    def __init__(self, text: _Text) -> None:
        self._text = text
        self._is_in_string = False
        self._cut_escape = ""
        self._spellings: deque[str] = deque()
        """Of each character that `text` holds back."""

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        spelled = self._cut_escape + piece
        self._cut_escape = ""
        passed: list[str] = []
        for unit in _JSON_UNIT.finditer(spelled):
            if unit["cut"] is not None:
                self._cut_escape += unit[0]
            elif unit[0] == '"':
                passed.append(self._pass("", is_last=True) + '"')
                self._is_in_string = not self._is_in_string
            elif not self._is_in_string:
                passed.append(unit[0])
            elif unit["escape"]:
                self._spellings.append(unit[0])
                passed.append(self._pass(json.loads(f'"{unit[0]}"')))
            else:
                self._spellings.extend(unit[0])
                passed.append(self._pass(unit[0]))
        if is_last:
            passed.append(self._pass("", is_last=True) + self._cut_escape)
            self._cut_escape = ""
        return "".join(passed)

    def _pass(self, decoded: str, *, is_last: bool = False) -> str:
        passed = []
        for old, new in self._text.parts(decoded, is_last=is_last):
            spelled = "".join(self._spellings.popleft() for _ in old)
            passed.append(spelled if new == old else json.dumps(new, ensure_ascii=False)[1:-1])
        return "".join(passed)


def _flags_of(pattern: re.Pattern[str]) -> int:
    """The two libraries number their flags differently."""
    return sum(regex.RegexFlag[flag.name] for flag in re.RegexFlag(pattern.flags) if flag.name)
