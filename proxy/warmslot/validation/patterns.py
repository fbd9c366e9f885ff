"""The regular expressions that llama-server can turn into a grammar.

Others crash it, or make it drop the whole grammar without a word.
"""

import re

MAX_REPEAT = 1000
MAX_LENGTH = 2000
MAX_DEPTH = 16

_SHORTHANDS = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}
_CLASS = re.compile(r"\[(\^?)((?:\\.|[^\]\\])+)\]")
_LITERAL = re.compile(r'[^\\^$\[\]()|{}*+?"\x00-\x1f]|\\[.\[\]()|{}*+?]')
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,4})(,([0-9]{0,4}))?\})\??")


class _UnsupportedError(Exception):
    pass


def translate(pattern: str) -> str | None:
    """The same pattern in the server's dialect, or None if it has none."""
    if not (pattern.startswith("^") and pattern.endswith("$")) or len(pattern) > MAX_LENGTH:
        return None
    reader = _Reader(pattern[1:-1])
    try:
        text, _, _ = reader.sequence(0)
    except _UnsupportedError:
        return None
    return f"^{text}$" if text and not reader.rest else None


class _Reader:
    """Each method returns a translation, whether it can match nothing, and how often it repeats at most."""

    def __init__(self, pattern: str) -> None:
        self.rest = pattern

    def sequence(self, depth: int) -> tuple[str, bool, int]:
        items = []
        while self.rest and self.rest[0] not in "|)":
            items.append(self._repeated(*self._atom(depth)))
        return "".join(i[0] for i in items), all(i[1] for i in items), max((i[2] for i in items), default=1)

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        if match := re.match(pattern, self.rest):
            self.rest = self.rest[match.end() :]
        return match

    def _atom(self, depth: int) -> tuple[str, bool, int]:
        if depth < MAX_DEPTH and self._take(r"\((?:\?:)?"):
            options = [self.sequence(depth + 1)]
            while self._take(r"\|"):
                options.append(self.sequence(depth + 1))
            if self._take(r"\)") and all(text for text, _, _ in options):
                text = "|".join(option[0] for option in options)
                return f"({text})", any(option[1] for option in options), max(option[2] for option in options)
        elif match := self._take(_CLASS):
            members = re.sub(r"\\(.)", _in_class, match[2])
            return f"[{match[1]}{members}]", False, 1
        elif match := self._take(r"\\([dws/^$-])"):
            return f"[{_in_class(match)}]", False, 1
        elif match := self._take(_LITERAL):
            return match[0], False, 1
        raise _UnsupportedError

    def _repeated(self, text: str, can_be_empty: bool, repeats: int) -> tuple[str, bool, int]:
        if not (match := self._take(_QUANTIFIER)):
            return text, can_be_empty, repeats
        sign, least, _, most = match.groups()
        repeats *= max(int(most or least or 1), 1)
        if can_be_empty or repeats > MAX_REPEAT or (most and int(most) < max(int(least), 1)) or match[0] == "{0}":
            raise _UnsupportedError
        return text + (sign or match[0].removesuffix("?")), sign in ("*", "?") or least == "0", repeats


def _in_class(escape: re.Match[str]) -> str:
    character = escape[1]
    if character in _SHORTHANDS:
        return _SHORTHANDS[character]
    if character.isalnum() or not character.isascii() or character in '"\\':
        raise _UnsupportedError
    return f"\\x{ord(character):02x}"
