"""Showing the model all that its tools say. Many templates write a schema their own way, and skip nested parts."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from warmslot.plugin import IN_HISTORY, JSON, Memo, Request, RequestError, listed_tools
from warmslot_plugins.canonicalize.probe import TemplateProbe, said

MAX_REMEMBERED_CHARS = 8 * 1024**2
HEADING = "More on its parameters:"
_WORD = re.compile(r"[A-Za-z0-9]+")
_NAMED = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class _Finding(NamedTuple):
    shows_tools: bool

    additions: dict[int, str]
    """By a tool's index, what its description must say as well."""

    @property
    def size(self) -> int:
        return 256 + sum(map(len, self.additions.values()))


class ToolTexts:
    def __init__(self, probe: TemplateProbe) -> None:
        self._probe = probe
        self._findings: Memo[bytes, _Finding] = Memo(MAX_REMEMBERED_CHARS, lambda finding: finding.size)

    async def mend(self, request: Request) -> None:
        tools = listed_tools(request.body)
        if not tools:
            return
        key = hashlib.sha256(orjson.dumps([request.scope, tools])).digest()
        finding = self._findings.get(key) or await self._try(tools)
        if finding.size <= MAX_REMEMBERED_CHARS:
            self._findings[key] = finding
        if not finding.shows_tools and request.body.get("tool_choice") != "none":
            message = "The model's chat template has no place for tools. Leave out `tools`, or use another template."
            raise RequestError(message, code="tools_not_supported", param="tools")
        places = [index for index, tool in enumerate(request.body["tools"]) if IN_HISTORY not in tool]
        request.body["tools"] = tools = list(request.body["tools"])
        for number, addition in finding.additions.items():
            index = places[number]
            function = tools[index]["function"]
            description = f"{function.get('description', '')}\n{addition}".lstrip()
            tools[index] = tools[index] | {"function": function | {"description": description}}
            request.report_repair("schema_described", f"tools[{index}]")

    async def _try(self, tools: list[JSON]) -> _Finding:
        marked = orjson.loads(orjson.dumps(tools))
        facts = [list(_marked(tool["function"].get("parameters"), f"Qz{at}t")) for at, tool in enumerate(marked)]
        for index, tool in enumerate(marked):
            tool["function"]["description"] = f"Qz{index}tz"
        prompt = await self._probe.render([said("user", "Qz0")], {"tools": True}, marked)
        if prompt is None:
            return _Finding(True, {})  # The request itself will be refused, and then repaired.
        if "Qz0tz" not in prompt:
            return _Finding(tools[0]["function"]["name"] in prompt, {})
        shown = set(_WORD.findall(prompt))
        lost = [[line for sign, line in own if not shown.issuperset(_WORD.findall(sign))] for own in facts]
        return _Finding(True, {index: "\n".join([HEADING, *lines]) for index, lines in enumerate(lost) if lines})


def _marked(schema: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """Put marks in the schema's texts. Yields what shows that a text is in a prompt, and a line that would state it."""
    for number, (place, part) in enumerate(_parts(schema, "")):
        name = place or "(all)"
        mark = f"{prefix}{number}"
        if isinstance(part.get("description"), str) and part["description"]:
            yield f"{mark}d", f"- {name}: {part['description']}"
            part["description"] += f" {mark}d"
        elif place and not place.endswith("[]"):
            yield place.rpartition(".")[2], f"- {name}: {part.get('type', 'any')}"
        values = part.get("enum")
        if isinstance(values, list) and values and isinstance(values[-1], str):
            yield f"{mark}e", f"- {name}: one of {orjson.dumps(values).decode()}"
            part["enum"] = [*values, f"{mark}e"]


def _parts(schema: Any, path: str) -> Iterator[tuple[str, JSON]]:
    """A schema and those within it, each with a path such as `edits[].old`."""
    if isinstance(schema, list):
        for one in schema:
            yield from _parts(one, path)
    elif isinstance(schema, dict):
        yield path, schema
        for keyword in _NAMED:
            if isinstance(members := schema.get(keyword), dict):
                for name, member in members.items():
                    yield from _parts(member, f"{path}.{name}".lstrip("."))
        for keyword in _NESTED:
            yield from _parts(schema.get(keyword), f"{path}[]" if keyword in ("items", "prefixItems") else path)
