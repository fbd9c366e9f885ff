"""Checking a GBNF grammar. Given one that it can't parse, llama-server answers without any."""

import re
from dataclasses import dataclass, field

MAX_LENGTH = 256 * 1024
MAX_REPEAT = 2000
MAX_DEPTH = 64

_CHARACTER = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]])"""
_TERMINAL = re.compile(rf'"(?:{_CHARACTER}|[^"\\])*+"|\[(?:{_CHARACTER}|[^\]\\])*+\]|!?<[^>]+>|\.')
_NAME = re.compile(r"[A-Za-z0-9-]+")
_REPEAT = re.compile(r"[*+?]|\{\s*([0-9]{1,9})\s*(,\s*([0-9]{0,9})\s*)?\}")
_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:\s+|#[^\r\n]*)*+")


@dataclass
class _Item:
    """A terminal, a rule's name, or a group of options, with its repetition."""

    name: str | None = None
    options: "list[list[_Item]]" = field(default_factory=list)
    optional: bool = False
    unbounded: bool = False


class Grammar:
    """Raises ValueError, with the line, for a grammar that the server would not use."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        self._text, self._at = text, 0
        self._rules: dict[str, _Item] = {}
        self._used = {"root"}
        self._emptiness: dict[str, bool | None] = {}
        self._skip(_SPACE_AND_LINES)
        while self._at < len(text):
            self._rule()
        if missing := self._used - self._rules.keys():
            raise ValueError(f"it has no rule `{min(missing)[:64]}`")
        try:
            for name in self._rules:
                self._can_be_empty(_Item(name))
            self.always_goes_on = self._goes_on(_Item("root"), set())
            """Whether more can follow any text that it allows, so that it never has to end."""
        except RecursionError:
            raise ValueError("its rules are nested too deeply") from None

    def _skip(self, space: re.Pattern[str]) -> None:
        self._take(space)

    def _take(self, pattern: re.Pattern[str] | str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self._text, self._at):
            self._at = match.end()
        return match

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"line {self._text.count(chr(10), 0, self._at) + 1} {problem}")

    def _rule(self) -> None:
        name = self._take(_NAME)
        self._skip(_SPACE)
        if not (name and self._take("::=")):
            raise self._error("does not start with `name ::=`")
        self._rules[name[0]] = _Item(options=self._options(0))
        if not self._take(r"[\r\n]|\Z"):
            raise self._error("has something unclosed, unknown or misplaced")
        self._skip(_SPACE_AND_LINES)

    def _options(self, depth: int) -> list[list[_Item]]:
        options: list[list[_Item]] = []
        while not options or self._take(r"\|"):
            self._skip(_SPACE_AND_LINES)
            options.append([])
            while item := self._item(depth):
                options[-1].append(item)
        return options

    def _item(self, depth: int) -> _Item | None:
        space = _SPACE_AND_LINES if depth else _SPACE
        if terminal := self._take(_TERMINAL):
            item = _Item(optional=terminal[0] == '""')
        elif name := self._take(_NAME):
            item = _Item(name[0])
            self._used.add(name[0])
        elif depth < MAX_DEPTH and self._take(r"\("):
            item = _Item(options=self._options(depth + 1))
            if not self._take(r"\)"):
                raise self._error("lacks a `)`")
        else:
            return None
        self._skip(space)
        while repeat := self._take(_REPEAT):
            least, has_comma, most = repeat.groups()
            if least and (max(int(least), int(most or 0)) >= MAX_REPEAT or int(most or least) < int(least)):
                raise self._error(f"has a repetition that is backwards, or of {MAX_REPEAT} or more")
            unbounded = repeat[0] in "*+" or bool(has_comma and not most)
            item = _Item(None, [[item]], repeat[0] in "*?" or int(least or 1) == 0, unbounded)
            self._skip(space)
        return item

    def _can_be_empty(self, item: _Item) -> bool:
        """Looks only at what an item can start with, so meeting a rule again means left recursion."""
        if item.name:
            if item.name not in self._emptiness:
                self._emptiness[item.name] = None
                self._emptiness[item.name] = self._can_be_empty(self._rules[item.name])
            if (known := self._emptiness[item.name]) is None:
                raise ValueError(f"rule `{item.name[:64]}` starts with itself")
            return known
        empties = [all(self._can_be_empty(part) for part in option) for option in item.options]
        if item.unbounded and any(empties):
            raise ValueError("it repeats, without limit, something that can be empty")
        return item.optional or any(empties)

    def _goes_on(self, item: _Item, assumed: set[str]) -> bool:
        if item.name:
            if item.name in assumed:
                return True
            assumed.add(item.name)
            return self._goes_on(self._rules[item.name], assumed)
        endings = (bool(option) and self._goes_on(option[-1], assumed) for option in item.options)
        return item.unbounded or (bool(item.options) and all(endings))
