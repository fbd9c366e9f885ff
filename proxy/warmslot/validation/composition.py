"""Restating a schema that is made of others, in the forms that llama-server's grammar compiler reads.

The compiler takes one keyword of a schema, such as `$ref` or `anyOf`, and ignores those beside it.
"""

import re
from collections.abc import Iterator
from typing import Any

import orjson

from warmslot.plugin import JSON

MAX_COPIED_BYTES = 256 * 1024
"""Definitions that hold each other twice would double at each step."""
MAX_PARTS = 32

CHOICES = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_NAMED = ("properties", *_DEFINITIONS)
_NOT_COPIED = (*_DEFINITIONS, "$schema", "$id")
_OBJECT_KEYWORDS = ("type", "properties", "required", "additionalProperties")
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]+")


def walk(schema: JSON, place: str = "") -> Iterator[tuple[str, JSON]]:
    """The schema and those inside it that the compiler reads, each with its place."""
    yield place, schema
    holders: list[tuple[Any, Any, str]] = []
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, dict):
            holders += [(value, name, f"{place}.{keyword}.{name[:64]}") for name in value]
        elif keyword in (*CHOICES, "items", "prefixItems") and isinstance(value, list):
            holders += [(value, index, f"{place}.{keyword}[{index}]") for index in range(len(value))]
        elif keyword == "items" or (keyword == "additionalProperties" and isinstance(value, dict)):
            holders.append((schema, keyword, f"{place}.{keyword}"))
    for holder, key, name in holders:
        if holder[key] is True:
            holder[key] = {}
        if isinstance(holder[key], dict):
            yield from walk(holder[key], name)


def resolve(reference: Any, root: JSON) -> Any:
    """None unless it points into this schema."""
    target: Any = root
    try:
        start, *steps = reference.split("/")
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return target if start == "#" else None


def simplify(root: JSON, *, is_tool: bool) -> None:
    """In place. Every `$ref` must resolve, and none may lead straight back to itself."""
    _name_targets(root)
    merger = _Merger(root)
    for _, schema in reversed(list(walk(root))):
        merger.merge_all_of(schema)
        merger.spread_over_choices(schema)
    if is_tool:
        # Templates look for a function's parameters at the root.
        merger.inline(root)
        for choice in _choices(root):
            merger.inline(choice)


def _name_targets(root: JSON) -> None:
    """Make each `$ref` point at a definition. The compiler refuses `#`, and other paths may not outlast a merge."""
    referrers = [schema for _, schema in walk(root) if not _DEFINITION.fullmatch(schema.get("$ref", "#/$defs/_"))]
    targets = {schema["$ref"]: resolve(schema["$ref"], root) for schema in referrers}
    if not targets:
        return
    definitions = root.setdefault("$defs", {})
    if not isinstance(definitions, dict):
        return
    names = {reference: f"part{len(definitions) + index}_" for index, reference in enumerate(targets)}
    for schema in referrers:
        schema["$ref"] = f"#/$defs/{names[schema['$ref']]}"
    for reference, target in targets.items():
        if isinstance(target, dict) and target is not root:
            definitions[names[reference]] = dict(target)
            target.clear()
            target["$ref"] = f"#/$defs/{names[reference]}"
    if "#" in targets:
        definitions[names["#"]] = orjson.loads(_encoded(root))


class _Merger:
    """What it has no room to copy stays as it is, and is left to the check of the reply."""

    def __init__(self, root: JSON) -> None:
        self._root = root
        self._room = MAX_COPIED_BYTES

    def inline(self, schema: JSON) -> None:
        while "$ref" in schema and (target := self._copy(resolve(schema["$ref"], self._root))) is not None:
            del schema["$ref"]
            self._add(schema, target)

    def merge_all_of(self, schema: JSON) -> None:
        parts = schema.get("allOf")
        if not (isinstance(parts, list) and all(isinstance(part, dict) for part in parts)):
            return
        if len(parts) > MAX_PARTS:
            return
        is_wrapper = len(parts) == 1 and "properties" not in schema and "$ref" not in schema
        if not is_wrapper:
            for part in parts:
                self.inline(part)
            if any("$ref" in part for part in parts):
                return
        del schema["allOf"]
        for part in parts:
            self._add(schema, part)

    def spread_over_choices(self, schema: JSON) -> None:
        """Properties that stand beside the choices hold for each of them."""
        if "properties" not in schema:
            return
        shared = {keyword: schema[keyword] for keyword in _OBJECT_KEYWORDS if keyword in schema}
        for choice in _choices(schema):
            merged = self._copy(shared)
            if merged is not None:
                self.inline(choice)
                self._add(merged, choice)
                choice.update(merged)

    def _add(self, schema: JSON, other: JSON) -> None:
        """Where the two can't be joined, `schema` wins. It then allows more than both do, and never less."""
        for keyword, theirs in other.items():
            match keyword, schema.setdefault(keyword, theirs), theirs:
                case _, ours, _ if ours is theirs:
                    pass
                case "properties", dict(ours), dict():
                    for name, member in theirs.items():
                        if ours.setdefault(name, member) != member:
                            ours[name] = {"allOf": [ours[name], member]}
                            self.merge_all_of(ours[name])
                case "required", list(ours), list():
                    schema[keyword] = list(dict.fromkeys(map(str, ours + theirs)))
                case "enum", list(ours), list():
                    allowed = set(map(orjson.dumps, theirs))
                    schema[keyword] = [value for value in ours if orjson.dumps(value) in allowed] or ours
                case "type", "number" | list(), str():
                    schema[keyword] = theirs

    def _copy(self, schema: Any) -> JSON | None:
        if self._room <= 0 or not isinstance(schema, dict):
            return None
        encoded = _encoded(schema)
        # The least that a copy costs also bounds how deep two recursive definitions are merged.
        self._room -= max(len(encoded), MAX_COPIED_BYTES // 100)
        return orjson.loads(encoded)  # type: ignore[no-any-return]


def _choices(schema: JSON) -> list[JSON]:
    choices = schema.get("oneOf") or schema.get("anyOf")
    return [choice for choice in choices if isinstance(choice, dict)] if isinstance(choices, list) else []


def _encoded(schema: JSON) -> bytes:
    return orjson.dumps({keyword: value for keyword, value in schema.items() if keyword not in _NOT_COPIED})
