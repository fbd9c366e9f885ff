"""The regular expressions that llama-server can turn into a grammar.

Others crash it, or make it drop the whole grammar without a word. It also applies a pattern to a string as
JSON spells it, where a bare quote or backslash would break the reply.
"""

import re
import sys
from typing import NamedTuple, TypeAlias

from warmslot.memo import memoized

MAX_REPEAT = 1000
MAX_LENGTH = 2000
MAX_DEPTH = 16
BACKSLASH = r"[\x5c]"

_Ranges: TypeAlias = list[tuple[int, int]]
"""Of code points, with both ends included."""

_SHORTHANDS: dict[str, _Ranges] = {
    "d": [(0x30, 0x39)],
    "w": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "s": [(0x09, 0x0D), (0x20, 0x20)],
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_JSON_ESCAPES = {'"': r"\x22", "\\": r"\x5c", "\n": "n", "\r": "r", "\t": "t"}
_NEVER_BARE: _Ranges = [(0x00, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\.|[^\]\\]"
_MEMBER = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_CLASS = re.compile(r"\[(\^?)((?:\\.|[^\]\\])+)\]")
_LITERAL = re.compile(r'[^\\^$\[\]()|{}*+?".\x00-\x1f]|\\[.\[\]()|{}*+?]')
_ESCAPED = re.compile(r'\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\.|[".]')
_TRANSLATED = re.compile(r"\[\\x5c\]\[(?:\\x22|\\x5c|[nrt])+\](?=\))")
"""A JSON escape as we write one. A worker gets what its router has translated."""
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,4})(,([0-9]{0,4}))?\})\??")


class _UnsupportedError(Exception):
    pass


class _Piece(NamedTuple):
    text: str
    can_be_empty: bool = False
    repeats: int = 1
    """The most that any part of it is repeated."""


def translate(pattern: str) -> str | None:
    """The same pattern in the server's dialect, or None if it has none.

    One that may match anywhere has none: a model that did not think of it could never close its string.
    """
    if not pattern.startswith("^") or len(pattern) > MAX_LENGTH:
        return None
    reader = _Reader(pattern[1:])
    try:
        text = reader.sequence(0).text
    except _UnsupportedError:
        return None
    if not text or reader.rest not in ("", "$"):
        return None
    if not reader.rest:
        text = text.removesuffix(f"{_one_character('.')}*") + f"{_any_of(complement([]))}*"
    return f"^{text}$"


class _Reader:
    def __init__(self, pattern: str) -> None:
        self.rest = pattern

    def sequence(self, depth: int) -> _Piece:
        pieces = []
        while self.rest and self.rest[0] not in "|)$":
            pieces.append(self._repeated(self._atom(depth)))
        text = "".join(piece.text for piece in pieces)
        repeats = max((piece.repeats for piece in pieces), default=1)
        return _Piece(text, all(piece.can_be_empty for piece in pieces), repeats)

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        if match := re.match(pattern, self.rest):
            self.rest = self.rest[match.end() :]
        return match

    def _atom(self, depth: int) -> _Piece:
        if depth < MAX_DEPTH and self._take(r"\((?:\?:|\?P?<\w+>)?"):
            return self._group(depth + 1)
        if match := self._take(_LITERAL) or self._take(_TRANSLATED):
            return _Piece(match[0])
        if match := self._take(_CLASS) or self._take(_ESCAPED):
            return _Piece(_one_character(match[0]))
        raise _UnsupportedError

    def _group(self, depth: int) -> _Piece:
        options = [self.sequence(depth)]
        while self._take(r"\|"):
            options.append(self.sequence(depth))
        if not (self._take(r"\)") and all(option.text for option in options)):
            raise _UnsupportedError
        text = "|".join(option.text for option in options)
        repeats = max(option.repeats for option in options)
        return _Piece(f"({text})", any(option.can_be_empty for option in options), repeats)

    def _repeated(self, piece: _Piece) -> _Piece:
        match = self._take(_QUANTIFIER)
        if not match:
            return piece
        sign, least, _, most = match.groups()
        repeats = piece.repeats * max(int(most or least or 1), 1)
        is_backwards = most and int(most) < max(int(least), 1)
        if piece.can_be_empty or repeats > MAX_REPEAT or is_backwards or match[0] == "{0}":
            raise _UnsupportedError
        return _Piece(piece.text + (sign or match[0].removesuffix("?")), sign in ("*", "?") or least == "0", repeats)


@memoized(256)
def _one_character(source: str) -> str:
    """For a class, an escape or a dot."""
    match = _CLASS.fullmatch(r"[^\n\r]" if source == "." else source)
    members = _members(match[2] if match else source)
    return _any_of(complement(members) if match and match[1] else members)


def _members(text: str) -> _Ranges:
    ranges: _Ranges = []
    for first, last in _MEMBER.findall(text):
        shorthand = _SHORTHANDS.get(first[1:].lower())
        if not shorthand:
            ranges.append((_code(first), _code(last or first)))
            continue
        ranges += shorthand if first.islower() else complement(shorthand)
        if last:  # After a shorthand, a hyphen is only itself.
            ranges += _members("-") + _members(last)
    if any(first > last for first, last in ranges):
        raise _UnsupportedError
    return ranges


def _code(character: str) -> int:
    if len(character) > 2:
        code = int(character[2:], 16)
    elif len(character) == 2 and character[1].isalnum():
        code = ord(_CONTROLS.get(character[1], "\ud800"))
    else:
        code = ord(character[-1])
    if 0xD800 <= code <= 0xDFFF:  # An unknown escape, or half a character.
        raise _UnsupportedError
    return code


def complement(ranges: _Ranges) -> _Ranges:
    """The code points that are in none of the ranges."""
    gaps = []
    start = 0
    for first, last in sorted(ranges):
        if first > start:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return [*gaps, (start, sys.maxunicode)] if start <= sys.maxunicode else gaps


def _any_of(ranges: _Ranges) -> str:
    """One of these characters, as it stands in a JSON string."""
    bare = complement(complement(ranges) + _NEVER_BARE)
    options = []
    if bare and bare[-1][1] == sys.maxunicode:
        options.append(f"[^{_spelled(complement(bare))}]")
    elif bare:
        options.append(f"[{_spelled(bare)}]")
    escapes = [escape for one, escape in _JSON_ESCAPES.items() if any(a <= ord(one) <= b for a, b in ranges)]
    if escapes:
        options.append(f"{BACKSLASH}[{''.join(escapes)}]")
    if not options:
        raise _UnsupportedError
    return f"({'|'.join(options)})" if escapes else options[0]


def _spelled(ranges: _Ranges) -> str:
    def spell(code: int) -> str:
        return f"\\x{code:02x}" if code < 0x20 or chr(code) in '"\\[]^-\x7f' else chr(code)

    return "".join(spell(first) if first == last else f"{spell(first)}-{spell(last)}" for first, last in ranges)
