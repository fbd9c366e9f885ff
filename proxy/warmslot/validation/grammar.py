"""Checking a GBNF grammar. Given one that it can't parse, llama-server answers without any."""

import re
from dataclasses import dataclass
from typing import TypeAlias

MAX_LENGTH = 256 * 1024
MAX_SYMBOLS = 2**16
MAX_REPEAT = 2000
MAX_DEPTH = 64

_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
CHARACTER = r"""\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]])"""
_SYMBOL = re.compile(
    rf"""(?:[ \t]+|\#[^\r\n]*)*+ (?:
        (?P<terminal> "(?:{CHARACTER}|[^"\\])*+" | \[(?:{CHARACTER}|[^\]\\])*+\] | !?<[^>]+> | \. )
      | (?P<name> [A-Za-z0-9-]+ )
      | (?P<repeat> [*+?] | \{{ \s* (?P<least>[0-9]{{1,9}}) \s* (?: ,\s* (?P<most>[0-9]{{0,9}}) \s* )? \}} )
      | (?P<lines> [\r\n] (?:\s+|\#[^\r\n]*)*+ )
      | (?P<define> ::= ) | (?P<bar> \| ) | (?P<open> \( ) | (?P<close> \) ) | (?P<end> \Z ) | (?P<unknown> . )
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class Item:
    """A terminal, a rule's name, or a group of options. A repetition is a group of one item."""

    name: str = ""
    terminal: str = ""
    options: "Options" = ()
    least: int = 1
    most: int | None = 1

    def __str__(self) -> str:
        if not self.options:
            return self.name or self.terminal
        if (self.least, self.most) != (1, 1):
            return f"{self.options[0][0]}{{{self.least},{'' if self.most is None else self.most}}}"
        return f"({' | '.join(' '.join(map(str, option)) for option in self.options)})"


Options: TypeAlias = tuple[tuple[Item, ...], ...]


class Grammar:
    """Raises ValueError, with the line, for a grammar that the server would not use."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        self._symbols = enumerate(_SYMBOL.finditer(text))
        self._advance()
        self.rules: dict[str, Item] = {}
        self._used = {"root"}
        self._emptiness: dict[str, bool | None] = {}
        self._take("lines")
        while self._kind != "end":
            self._rule()
        if missing := self._used - self.rules.keys():
            raise ValueError(f"it has no rule `{min(missing)[:64]}`")
        try:
            for name in self.rules:
                self._can_be_empty(Item(name))
            self.always_goes_on = self._goes_on(Item("root"), set())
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
        name = self._take("name")
        if not (name and self._take("define", and_lines=True)):
            raise self._error("does not start with `name ::=`")
        self.rules[name["name"]] = Item(options=self._options(0))
        if not (self._take("lines") or self._kind == "end"):
            raise self._error("has something unclosed, unknown or misplaced")

    def _options(self, depth: int) -> Options:
        options: list[list[Item]] = []
        while not options or self._take("bar", and_lines=True):
            options.append([])
            while item := self._item(depth):
                options[-1].append(item)
        return tuple(map(tuple, options))

    def _item(self, depth: int) -> Item | None:
        is_nested = depth > 0
        if terminal := self._take("terminal", and_lines=is_nested):
            item = Item(terminal=terminal["terminal"])
        elif name := self._take("name", and_lines=is_nested):
            item = Item(name["name"])
            self._used.add(name["name"])
        elif depth < MAX_DEPTH and self._take("open", and_lines=True):
            item = Item(options=self._options(depth + 1))
            if not self._take("close", and_lines=is_nested):
                raise self._error("lacks a `)`")
        else:
            return None
        while repeat := self._take("repeat", and_lines=is_nested):
            least, most = _bounds(repeat)
            if max(least, most or 0) >= MAX_REPEAT or (most is not None and most < least):
                raise self._error(f"has a repetition that is backwards, or of {MAX_REPEAT} or more")
            item = Item(options=((item,),), least=least, most=most)
        return item

    def _can_be_empty(self, item: Item) -> bool:
        """Looks only at what an item can start with, so meeting a rule again means left recursion."""
        if item.name:
            if item.name not in self._emptiness:
                self._emptiness[item.name] = None
                self._emptiness[item.name] = self._can_be_empty(self.rules[item.name])
            known = self._emptiness[item.name]
            if known is None:
                raise ValueError(f"rule `{item.name[:64]}` starts with itself")
            return known
        empties = [all(map(self._can_be_empty, option)) for option in item.options]
        if item.most is None and any(empties):
            raise ValueError("it repeats, without limit, something that can be empty")
        return item.least == 0 or item.terminal == '""' or any(empties)

    def _goes_on(self, item: Item, assumed: set[str]) -> bool:
        if item.name:
            if item.name in assumed:
                return True
            assumed.add(item.name)
            return self._goes_on(self.rules[item.name], assumed)
        endings = (bool(option) and self._goes_on(option[-1], assumed) for option in item.options)
        return item.most is None or (bool(item.options) and all(endings))


def _bounds(repeat: re.Match[str]) -> tuple[int, int | None]:
    sign, least, most = repeat.group("repeat", "least", "most")
    if sign in _SIGNS:
        return _SIGNS[sign]
    return int(least), None if most == "" else int(most or least)
