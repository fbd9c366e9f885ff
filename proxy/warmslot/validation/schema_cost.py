"""What a schema costs llama-server, which turns it into a grammar. `grammar_cost` says why a grammar can be costly."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import orjson

from warmslot.memo import memoized
from warmslot.plugin import JSON, Request, Schema
from warmslot.validation.composition import CHOICES, resolve, walk
from warmslot.validation.fields import invalid
from warmslot.validation.grammar import Grammar
from warmslot.validation.grammar_cost import MAX_STACKS, TooCostlyError, search
from warmslot.validation.json_size import characters_in
from warmslot.validation.schemas import take_out

MAX_COST = 2**19
"""For all of a request's schemas: elements of the server's grammar, and steps of our own search."""
MAX_PATTERN_STEPS = 2**14
MAX_CACHED_BYTES = 256 * 1024

_ANY_NAME = None
_PATTERN_ATOM = re.compile(r"(\[(?:\\.|[^\]\\])+\]|\{[0-9,]+\}|[()|*+?.])|\\?(.)", re.DOTALL)
_PATTERN_CHOICE = re.compile(r"[|*+?{]")

Rivals: TypeAlias = Counter[int]
"""The schemas that a value may be following, by `id`, each with the number of ways that lead to it."""


class _Verdict(NamedTuple):
    cost: int
    changed: bytes | None
    taken_out: list[str]


def bound_schemas(request: Request) -> None:
    """Take out of the body's schemas what would hold the server, or refuse them. Replies are still checked in full."""
    cost = 0
    for holder, key, given in _schemas_in(request):
        encoded = orjson.dumps(holder[key])
        judge = _cached if len(encoded) <= MAX_CACHED_BYTES else _judge
        try:
            verdict = judge(encoded, given.param, is_tool=key == "parameters")
        except RecursionError:
            raise invalid(given.param, "has too long a chain of `$ref`") from None
        cost += verdict.cost
        if cost > MAX_COST:
            raise _too_large(given.param)
        if verdict.changed:
            holder[key] = orjson.loads(verdict.changed)
        if not given.is_strict:
            for place in verdict.taken_out:
                request.report_not_enforced(place)


def _schemas_in(request: Request) -> Iterator[tuple[JSON, str, Schema]]:
    """Where each of the server's schemas stands in the body, with the client's schema from which it was made."""
    body = request.body
    form = body.get("response_format") or {}
    for holder, key in ((body, "json_schema"), (form, "schema"), (form.get("json_schema") or {}, "schema")):
        if holder.get(key):
            yield holder, key, request.response_schemas[0]
    if request.kind == "chat":
        for tool in body.get("tools") or ():
            yield tool["function"], "parameters", request.tool_schemas[tool["function"]["name"]]


def _judge(encoded: bytes, param: str, *, is_tool: bool) -> _Verdict:
    root = orjson.loads(encoded)
    bill = _Bill(param)
    places = {}
    taken_out = []
    for place, schema in walk(root, param):
        places[id(schema)] = place
        if len(_listed(schema, "enum")) > MAX_STACKS:
            if not is_tool:  # A tool's schema is seldom the user's to mend.
                raise invalid(f"{place}.enum", f"has too many items: the limit is {MAX_STACKS}")
            taken_out.append(take_out(schema, "enum", place))
        if isinstance(schema.get("pattern"), str) and not _is_affordable(schema["pattern"], bill):
            taken_out.append(take_out(schema, "pattern", place))
        bill.add(_elements(schema))
    while union := _Rivalry(root, bill).costly_union():
        taken_out += [take_out(union, key, places.get(id(union), param)) for key in CHOICES if key in union]
    return _Verdict(bill.cost, orjson.dumps(root) if taken_out else None, taken_out)


# An agent sends the same tools on every turn.
_cached = memoized(256)(_judge)


@dataclass
class _Bill:
    param: str
    cost: int = 0

    def add(self, cost: int) -> None:
        self.cost += cost
        if self.cost > MAX_COST:
            raise _too_large(self.param)


def _too_large(param: str) -> Exception:
    return invalid(param, "makes too large a grammar. Use fewer properties, options or tools, or lower maximum lengths")


def _elements(schema: JSON) -> int:
    """The server writes out each repetition, and a rule for each pair of optional properties."""
    counts = [schema.get(keyword) for keyword in ("minLength", "maxLength", "minItems", "maxItems")]
    repeats = max((int(count) for count in counts if isinstance(count, int | float)), default=0)
    literals = characters_in([schema.get("const"), schema.get("enum"), list(_properties(schema))])
    return 8 + repeats + literals + len(_optional(schema)) ** 2


def _is_affordable(pattern: str, bill: _Bill) -> bool:
    """`pattern` is in the server's dialect, which differs from GBNF mainly in its literals."""
    bill.add(len(pattern) + sum(int(count) for count in re.findall(r"([0-9]{1,4})\}", pattern)))
    if not _PATTERN_CHOICE.search(pattern):
        return True
    atoms = _PATTERN_ATOM.findall(pattern[1:-1])
    rule = "".join(syntax or f'"\\U{ord(literal):08x}"' for syntax, literal in atoms)
    try:
        bill.add(search(Grammar(f"root ::= {rule}").rules, MAX_PATTERN_STEPS))
    except TooCostlyError:
        bill.add(MAX_PATTERN_STEPS)
        return False
    except ValueError:
        return False
    return True


@dataclass
class _Rivalry:
    """Follows a reply down through the schema, with every option of a union that the text so far has not ruled out."""

    root: JSON
    bill: _Bill
    _schemas: dict[int, JSON] = field(default_factory=dict)
    _options: dict[int, Rivals] = field(default_factory=dict)

    def costly_union(self) -> JSON | None:
        """The union at which the options become too many."""
        waiting: list[tuple[Rivals, JSON | None]] = [(self._options_of(self.root), self._union_at(self.root))]
        seen = set()
        while waiting:
            rivals, union = waiting.pop()
            key = frozenset(rivals.items())
            if key in seen:
                continue
            seen.add(key)
            self.bill.add(sum(len(_properties(self._schemas[one])) for one in rivals))
            if sum(ways * _width(self._schemas[one]) for one, ways in rivals.items()) > MAX_STACKS:
                if union is None:
                    raise _too_large(self.bill.param)
                return union
            for one in rivals:
                for member, following in self._through(self._schemas[one], rivals):
                    waiting.append((following, self._union_at(member) or union))
        return None

    def _through(self, schema: JSON, rivals: Rivals) -> Iterator[tuple[JSON, Rivals]]:
        """Each member of a value that follows `schema`, with the rivals for that member."""
        alive = list(rivals)
        required = _listed(schema, "required")
        for name in _member_names(schema):
            self.bill.add(len(alive))
            members = {one: _member(self._schemas[one], name) for one in alive}
            following: Rivals = Counter()
            for one, member in members.items():
                for option, ways in self._options_of(member).items():
                    following[option] += ways * rivals[one]
            own = _member(schema, name)
            yield own, following
            if len(alive) > 1 and name in required:
                alive = [one for one, member in members.items() if self._may_agree(own, member)]

    def _may_agree(self, own: Any, other: Any) -> bool:
        constants = [self._constant(own), self._constant(other)]
        return other is not None and (None in constants or constants[0] == constants[1])

    def _constant(self, schema: Any) -> list[Any] | None:
        """In an array, as it may be null."""
        options = [self._schemas[one] for one in self._options_of(schema)]
        match options:
            case [{"const": value}] | [{"enum": [value]}]:
                return [value]
        return None

    def _options_of(self, schema: Any) -> Rivals:
        """Itself, unless it is a reference or a union."""
        if not isinstance(schema, dict):
            return Counter()
        if id(schema) not in self._options:
            self._schemas[id(schema)] = schema
            options = self._options[id(schema)] = Counter()
            parts = [resolve(schema["$ref"], self.root)] if "$ref" in schema else _choices(schema)
            for part in parts:
                options.update(self._options_of(part))
                self.bill.add(len(self._options_of(part)))
            if not parts:
                options[id(schema)] = 1
        return self._options[id(schema)]

    def _union_at(self, schema: Any) -> JSON | None:
        while isinstance(schema, dict) and "$ref" in schema:
            schema = resolve(schema["$ref"], self.root)
        return schema if isinstance(schema, dict) and _choices(schema) else None


def _width(schema: JSON) -> int:
    """How many stacks the schema has by itself."""
    return max(len(_listed(schema, "enum")), len(_optional(schema)), len(_listed(schema, "type")), 1)


def _member_names(schema: JSON) -> list[str | int | None]:
    """In the server's order, which has the required properties first."""
    optional = dict.fromkeys(_optional(schema))
    names = [*(name for name in _properties(schema) if name not in optional), *optional, _ANY_NAME]
    places = range(max(len(_tuple_items(schema)), 1))
    return [name for name in (*names, *places) if isinstance(_member(schema, name), dict)]


def _member(schema: JSON, name: str | int | None) -> Any:
    if not isinstance(name, int):
        return _properties(schema).get(name, schema.get("additionalProperties"))
    items = _tuple_items(schema)
    return items[name] if name < len(items) else schema.get("items")


def _tuple_items(schema: JSON) -> list[Any]:
    return _listed(schema, "prefixItems") or _listed(schema, "items")


def _choices(schema: JSON) -> list[Any]:
    return [choice for keyword in CHOICES for choice in _listed(schema, keyword)]


def _optional(schema: JSON) -> list[str]:
    required = {name for name in _listed(schema, "required") if isinstance(name, str)}
    return [name for name in _properties(schema) if name not in required]


def _properties(schema: JSON) -> dict[Any, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _listed(schema: JSON, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
