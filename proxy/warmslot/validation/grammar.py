"""Checking a GBNF grammar. Given one that it can't parse, llama-server answers without any."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

MAX_LENGTH = 256 * 1024
MAX_SYMBOLS = 2**16
MAX_REPEAT = 2000
MAX_DEPTH = 64

_CHARACTER = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]])"""
_SYMBOL = re.compile(
    rf"""(?:[ \t]+|\#[^\r\n]*)*+ (?:
        (?P<terminal> "(?:{_CHARACTER}|[^"\\])*+" | \[(?:{_CHARACTER}|[^\]\\])*+\] | !?<[^>]+> | \. )
      | (?P<name> [A-Za-z0-9-]+ )
      | (?P<repeat> [*+?] | \{{ \s* (?P<least>[0-9]{{1,9}}) \s* (?: ,\s* (?P<most>[0-9]{{0,9}}) \s* )? \}} )
      | (?P<lines> [\r\n] (?:\s+|\#[^\r\n]*)*+ )
      | (?P<define> ::= ) | (?P<bar> \| ) | (?P<open> \( ) | (?P<close> \) ) | (?P<end> \Z ) | (?P<unknown> . )
    )""",
    re.VERBOSE,
)


@dataclass(slots=True)
class _Item:
    """A terminal, a rule's name, or a group of options, with its repetition."""

    name: str | None = None
    options: "Sequence[Sequence[_Item]]" = ()
    optional: bool = False
    unbounded: bool = False


class Grammar:
    """Raises ValueError, with the line, for a grammar that the server would not use."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        self._symbols = enumerate(_SYMBOL.finditer(text))
        self._advance()
        self._rules: dict[str, _Item] = {}
        self._used = {"root"}
        self._emptiness: dict[str, bool | None] = {}
        self._take("lines")
        while self._kind != "end":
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

    def _advance(self) -> None:
        count, self._next = next(self._symbols)
        self._kind = self._next.lastgroup
        if count > MAX_SYMBOLS:
            raise ValueError(f"it has more than {MAX_SYMBOLS} symbols")

    def _take(self, kind: str, *, and_lines: bool = False) -> re.Match[str] | None:
        if self._kind != kind:
            return None
        symbol = self._next
        self._advance()
        if and_lines and self._kind == "lines":
            self._advance()
        return symbol

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"line {self._next.string.count(chr(10), 0, self._next.start()) + 1} {problem}")

    def _rule(self) -> None:
        if not ((name := self._take("name")) and self._take("define", and_lines=True)):
            raise self._error("does not start with `name ::=`")
        self._rules[name["name"]] = _Item(options=self._options(0))
        if not (self._take("lines") or self._kind == "end"):
            raise self._error("has something unclosed, unknown or misplaced")

    def _options(self, depth: int) -> list[list[_Item]]:
        options: list[list[_Item]] = []
        while not options or self._take("bar", and_lines=True):
            options.append([])
            while item := self._item(depth):
                options[-1].append(item)
        return options

    def _item(self, depth: int) -> _Item | None:
        is_nested = depth > 0
        if terminal := self._take("terminal", and_lines=is_nested):
            item = _Item(optional=terminal["terminal"] == '""')
        elif name := self._take("name", and_lines=is_nested):
            item = _Item(name["name"])
            self._used.add(name["name"])
        elif depth < MAX_DEPTH and self._take("open", and_lines=True):
            item = _Item(options=self._options(depth + 1))
            if not self._take("close", and_lines=is_nested):
                raise self._error("lacks a `)`")
        else:
            return None
        while repeat := self._take("repeat", and_lines=is_nested):
            sign, least, most = repeat.group("repeat", "least", "most")
            if least and (max(int(least), int(most or 0)) >= MAX_REPEAT or int(most or least) < int(least)):
                raise self._error(f"has a repetition that is backwards, or of {MAX_REPEAT} or more")
            item = _Item(None, [[item]], sign in "*?" or int(least or 1) == 0, sign in "*+" or most == "")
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
        empties = [all(map(self._can_be_empty, option)) for option in item.options]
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
