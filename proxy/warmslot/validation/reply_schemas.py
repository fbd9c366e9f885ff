"""Taking the schemas out of a body: the client's own for the check of the reply, and simpler ones for the server."""

from collections.abc import Iterator
from typing import Any

import orjson

from warmslot.plugin import JSON, Request, Schema
from warmslot.validation.fields import invalid
from warmslot.validation.schemas import compilable

MAX_BYTES = 1024**2
"""For all the tools together, and for the answer."""

_LABELS = {"name", "description", "strict", "schema"}
"""The fields of OpenAI's wrapper around a schema."""


def take_tool_schemas(request: Request) -> None:
    converter = _Converter(request)
    request.tool_schemas = {}
    for index, tool in enumerate(request.body.get("tools") or ()):
        function = tool["function"]
        place = f"tools[{index}].function"
        is_strict = _take_strict(function, place) | _take_strict(tool, f"tools[{index}]")
        schema = Schema(orjson.dumps(function["parameters"]), f"{place}.parameters", is_strict)
        function["parameters"] = converter.for_server(schema, function["parameters"], is_tool=True)
        request.tool_schemas.setdefault(function["name"], schema)


def take_response_schemas(request: Request) -> None:
    """The server reads few of the forms, and fewer on a raw route, so the body is left with one that it does."""
    body = request.body
    form = body.get("response_format") or {}
    wrapper = form.get("json_schema") or {}
    is_strict = _take_strict(wrapper, "response_format.json_schema") | _take_strict(form, "response_format")
    given = {param: definition for param, definition in _forms(body, form, wrapper) if definition is not None}
    if not given and form.get("type") in ("json_object", "json_schema"):
        given = {"response_format": {"type": "object"}}
    if not given:
        return
    request.response_schemas = [Schema(orjson.dumps(one), param, is_strict) for param, one in given.items()]

    # There is one grammar. Any further schema is only checked.
    first = request.response_schemas[0]
    definition = _Converter(request).for_server(first, given[first.param])
    body.pop("json_schema", None)
    if request.kind != "chat" or first.param == "json_schema":
        body.pop("response_format", None)
        body["json_schema"] = definition
    elif first.param.startswith("response_format.json_schema") or form.get("type") != "json_object":
        labels = {name: wrapper[name] for name in ("name", "description") if name in wrapper}
        body["response_format"] = {"type": "json_schema", "json_schema": labels | {"schema": definition}}
    elif "schema" in form:
        form["schema"] = definition
    _settle_grammar(request)


def _forms(body: JSON, form: JSON, wrapper: JSON) -> Iterator[tuple[str, JSON | None]]:
    yield "response_format.json_schema.schema", wrapper.get("schema")
    if "schema" not in wrapper and wrapper.keys() - _LABELS:
        yield "response_format.json_schema", wrapper  # The client has left the wrapper out.
    yield "response_format.schema", form.get("schema")
    yield "json_schema", body.get("json_schema")


def _settle_grammar(request: Request) -> None:
    """Beside a schema, a raw route follows the `grammar`, even an empty one, and a chat ignores it."""
    if not request.body.get("grammar"):
        request.body.pop("grammar", None)
    elif "response_format" in request.body:
        request.report_not_enforced("grammar")


class _Converter:
    """Bounds the work for one request's schemas, which may grow as they are spelled out."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._room = MAX_BYTES

    def for_server(self, schema: Schema, given: JSON, *, is_tool: bool = False) -> JSON:
        self._check_room(schema, len(schema.encoded))
        converted = compilable(schema, is_tool=is_tool)
        self._check_room(schema, len(converted.encoded))
        self._room -= max(len(schema.encoded), len(converted.encoded))
        if not schema.is_strict:
            for place in converted.taken_out:
                self._request.report_not_enforced(place)
        return given if converted.encoded == schema.encoded else orjson.loads(converted.encoded)

    def _check_room(self, schema: Schema, size: int) -> None:
        if size > self._room:
            raise invalid(schema.param, f"makes the request's schemas too large: the limit is {MAX_BYTES} bytes")


def _take_strict(holder: JSON, place: str) -> bool:
    """It leaves the body, or a worker that is a Warmslot would fail a reply before we could ask for it again."""
    value: Any = holder.pop("strict", None)
    if not isinstance(value, bool | None):
        raise invalid(f"{place}.strict", "must be true or false")
    return bool(value)
