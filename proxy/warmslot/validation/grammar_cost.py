"""What a grammar costs llama-server.

The server keeps a stack for each way in which the reply so far can be parsed, and tries its whole vocabulary on each.
Where options begin alike, the stacks can double with every character. Whether they do can't be decided in general, so
we run the server's algorithm on the texts that make the most stacks, from every place in the grammar.
"""

import heapq
import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from warmslot.memo import memoized
from warmslot.validation.grammar import CHARACTER, Grammar, Item, Options
from warmslot.validation.patterns import complement

MAX_STACKS = 1024
MAX_PARSES = 2**15
"""Of one token. The server tries each parse by itself, even those that lead to the same stack."""
TOKEN_CHARS = 8
MAX_ELEMENTS = 2**19
"""In the server's rules, where repetitions are written out."""
MAX_STEPS = 2**18
"""Of our own search."""
_COPIES = 64
_TERMINAL_COPIES = 8
"""We search only so many copies of a repeated item, as further ones behave alike."""

_CHARACTERS = re.compile(rf"{CHARACTER}|.", re.DOTALL)
_RANGES = re.compile(rf"({CHARACTER}|.)(?:-({CHARACTER}|.))?", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""The code points that a terminal takes, both ends included."""
Stack: TypeAlias = tuple[int, ...]
"""Places in the rules. The last is where parsing goes on."""


class TooCostlyError(ValueError):
    pass


@memoized(32)
def affordable(text: str) -> tuple[str, bool]:
    """The grammar, or a cheaper one for the same language; and `Grammar.always_goes_on`. Raises ValueError."""
    grammar = Grammar(text)
    try:
        search(grammar.rules)
    except TooCostlyError:
        rules = {name: factored(rule) for name, rule in grammar.rules.items()}
        if rules == grammar.rules:
            raise
        search(rules)
        text = "".join(f"{name} ::= {rule}\n" for name, rule in rules.items())
    return text, grammar.always_goes_on


def search(rules: Mapping[str, Item], max_steps: int = MAX_STEPS) -> int:
    """Raises TooCostlyError. Returns the steps that it took."""
    try:
        if sum(map(_elements, rules.values())) > MAX_ELEMENTS:
            raise TooCostlyError(f"with its repetitions written out, it has more than {MAX_ELEMENTS} elements")
        return _Search(_Program(rules), max_steps).run()
    except RecursionError:
        raise ValueError("its rules are nested too deeply") from None


def _elements(item: Item) -> int:
    once = len(item.terminal) + 1 + sum(_elements(member) for option in item.options for member in option)
    return once * (item.most or item.least + 1)


def factored(item: Item) -> Item:
    """`a b | a c` becomes `a (b | c)`, which needs one stack for `a`."""
    if not item.options:
        return item
    by_first: dict[tuple[Item, ...], list[tuple[Item, ...]]] = defaultdict(list)
    for option in dict.fromkeys(item.options):
        by_first[option[:1]].append(option)
    options = []
    for alike in by_first.values():
        shared = list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*alike, strict=False)))
        items = [column[0] for column in shared]
        if len(alike) > 1:
            items.append(Item(options=tuple(one[len(shared) :] for one in alike)))
        options.append(tuple(map(factored, items)))
    return Item(options=tuple(options), least=item.least, most=item.most)


class _Opening(NamedTuple):
    """What the server makes of a place before it reads a character."""

    stacks: list[Stack]
    can_be_empty: bool
    visits: int


class _Program:
    """The rules as the server holds them: at each place stands a terminal, a rule's number, or an option's end."""

    def __init__(self, rules: Mapping[str, Item]) -> None:
        self.places: list[Ranges | int | None] = []
        self.options: dict[int, list[int]] = {}
        """The first places of each rule's options."""
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._unused = itertools.count(len(rules))
        self._openings: dict[int, _Opening] = {}
        for name, rule in rules.items():
            self._define(self._numbers[name], self._spell_options(rule.options))
        self._define(next(self._unused), [[self._numbers["root"]]])

    def opening(self, place: int) -> _Opening:
        if place not in self._openings:
            self._openings[place] = self._open(place)
        return self._openings[place]

    def after(self, place: int) -> Stack:
        return () if self.places[place + 1] is None else (place + 1,)

    def _open(self, place: int) -> _Opening:
        stacks: list[Stack] = []
        visits = 1
        while isinstance(rule := self.places[place], int):
            options = [self.opening(first) for first in self.options[rule]]
            visits += sum(option.visits for option in options)
            if visits > 4 * MAX_STACKS:
                raise _ambiguous()
            stacks += [self.after(place) + stack for option in options for stack in option.stacks]
            if not any(option.can_be_empty for option in options):
                return _Opening(stacks, False, visits)
            place += 1
        if self.places[place] is None:
            return _Opening(stacks, True, visits)
        return _Opening([*stacks, (place,)], False, visits)

    def _define(self, number: int, options: list[list[Ranges | int]]) -> int:
        self.options[number] = []
        for option in options:
            self.options[number].append(len(self.places))
            self.places += [*option, None]
        return number

    def _spell_options(self, options: Options) -> list[list[Ranges | int]]:
        return [[symbol for item in option for symbol in self._spell(item)] for option in options]

    def _spell(self, item: Item) -> list[Ranges | int]:
        if item.name:
            return [self._numbers[item.name]]
        if item.terminal:
            return list(_terminals(item.terminal))
        once = self._define(next(self._unused), self._spell_options(item.options))
        copies = _TERMINAL_COPIES if item.options[0] and item.options[0][0].terminal else _COPIES
        rest: list[Ranges | int] = []
        if item.most is None:
            loop = next(self._unused)
            rest = [self._define(loop, [[once, loop], []])]
        else:
            for _ in range(min(item.most - item.least, copies)):
                rest = [self._define(next(self._unused), [[once, *rest], []])]
        return [*[once] * min(item.least, copies), *rest]


def _terminals(text: str) -> Iterator[Ranges]:
    if text.startswith('"'):
        for code in map(_code_point, _CHARACTERS.findall(text[1:-1])):
            yield ((code, code),)
    elif text.startswith("["):
        members = _RANGES.findall(text[1:-1].removeprefix("^"))
        ranges = sorted((_code_point(first), _code_point(last or first)) for first, last in members)
        taken = tuple(complement(ranges) if text.startswith("[^") else ranges)
        if all(first > last for first, last in taken):
            raise ValueError(f"no character matches {text[:64]}")
        yield taken
    elif text.startswith("<"):  # A token stands for itself, as a character beyond Unicode.
        code = sys.maxunicode + 1 + int.from_bytes(text.encode())
        yield ((code, code),)
    else:
        yield ((0, sys.maxunicode),)


def _code_point(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord(_ESCAPES.get(character[1:], character[-1]))


class _Search:
    """A state is the server's stacks, each with the number of parses that have led to it within one token."""

    def __init__(self, program: _Program, max_steps: int) -> None:
        self._program = program
        self._max_steps = max_steps
        self._steps = 0
        self._seen: set[int] = set()
        self._waiting: list[tuple[bool, int, int, int, dict[Stack, int]]] = []

    def run(self) -> int:
        for place, symbol in enumerate(self._program.places):
            if isinstance(symbol, int):
                self._visit(dict.fromkeys(self._expand((place,)), 1), 0)
        while self._waiting:
            is_familiar, _, _, characters, state = heapq.heappop(self._waiting)
            if is_familiar and self._steps > self._max_steps // 4:
                break
            for stacks in self._matches(state):
                following: Counter[Stack] = Counter()
                for stack in stacks:
                    for successor in self._expand(stack[:-1] + self._program.after(stack[-1])):
                        following[successor] += state[stack]
                self._visit(following, characters + 1)
        return self._steps

    def _visit(self, state: dict[Stack, int], characters: int) -> None:
        """`characters` have been read since two parses first met."""
        parses = sum(state.values())
        if len(state) > MAX_STACKS or parses > MAX_PARSES:
            raise _ambiguous()
        if parses == len(state) or characters == TOKEN_CHARS:
            state = dict.fromkeys(state, 1)
            parses = len(state)
            characters = 0
        # Recursion makes endless states. We go on from one only if it has new tops, or many more stacks under them.
        # Familiar tops on new bottoms may still lead elsewhere, and get what time is left.
        tops = Counter(stack[-2:] for stack in state)
        outline = hash((_magnitude(parses), frozenset((top, _magnitude(count)) for top, count in tops.items())))
        placed = hash((outline, frozenset(stack[0] for stack in state)))
        if state and placed not in self._seen:
            heapq.heappush(self._waiting, (outline in self._seen, -parses, len(self._seen), characters, state))
            self._seen |= {outline, placed}

    def _expand(self, stack: Stack) -> set[Stack]:
        """The stacks with a terminal on top that this one stands for."""
        stacks: set[Stack] = set()
        while stack:
            opening = self._program.opening(stack[-1])
            stack = stack[:-1]
            self._spend((1 + len(opening.stacks)) * (1 + len(stack) // 32))
            stacks.update(stack + top for top in opening.stacks)
            if not opening.can_be_empty:
                break
        return stacks

    def _matches(self, state: dict[Stack, int]) -> Iterator[list[Stack]]:
        """For each kind of character, the stacks that take it."""
        by_terminal: dict[Ranges, list[Stack]] = defaultdict(list)
        for stack in state:
            terminal = self._program.places[stack[-1]]
            assert isinstance(terminal, tuple)
            by_terminal[terminal].append(stack)
        groups = list(by_terminal.values())
        spans = sorted((first, last, group) for group, ranges in enumerate(by_terminal) for first, last in ranges)
        kinds = set()
        covering: list[tuple[int, int, int]] = []
        for code, starting in itertools.groupby(spans, key=lambda span: span[0]):
            covering = [span for span in covering if span[1] >= code] + list(starting)
            self._spend(len(covering))
            kinds.add(frozenset(group for _, _, group in covering))
        for kind in kinds:
            yield [stack for group in kind for stack in groups[group]]

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._max_steps:
            raise TooCostlyError("it is too complex for its cost to be known")


def _magnitude(count: int) -> int:
    """Rises whenever a count grows by half."""
    return (count * count).bit_length()


def _ambiguous() -> TooCostlyError:
    return TooCostlyError(
        f"the server would have to follow more than {MAX_STACKS} of its options at once. "
        "Use fewer, or let them differ in how they begin"
    )
