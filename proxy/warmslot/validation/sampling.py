"""Checking the fields that steer generation, for values that crash, hang or mislead llama-server."""

from warmslot.plugin import JSON, Request
from warmslot.validation.fields import expect, invalid, optional
from warmslot.validation.grammar import Grammar
from warmslot.validation.schemas import compilable

MAX_STOPS = 256
MAX_LOGPROBS = 100
MAX_STOP_CHARS = 256

_NUMBERS = frozenset(
    {"temperature", "top_p", "min_p", "typical_p", "presence_penalty", "frequency_penalty", "repeat_penalty", "top_k"}
)
_SWITCHES = frozenset({"ignore_eos", "cache_prompt", "parallel_tool_calls", "return_progress", "timings_per_token"})
_CONSTRAINTS = frozenset({"response_format", "json_schema", "tools", "grammar"})
_COUNTS = frozenset({"n_probs", "top_logprobs", "n_keep", "n_discard", "repeat_last_n", "dry_penalty_last_n"})


def check_sampling(body: JSON, origin: Request) -> None:
    for field in [field for field, value in body.items() if value is None]:
        del body[field]
    for kind, fields in ((float, _NUMBERS), (bool, _SWITCHES), (int, _COUNTS)):
        for field in body.keys() & fields:
            body[field] = expect(body[field], kind, field)
    if body.get("repeat_penalty", 1) <= 0:
        raise invalid("repeat_penalty", "must be above 0")
    for field in body.keys() & _COUNTS:
        most = MAX_LOGPROBS if field.endswith("probs") else 2**24
        if not -1 <= body[field] <= most:
            raise invalid(field, f"must be from -1 to {most}")
    _check_stops(body)
    if not _CONSTRAINTS.isdisjoint(body):
        _check_constraints(body, origin)


def _check_stops(body: JSON) -> None:
    if "stop" in body:
        stops = [body["stop"]] if isinstance(body["stop"], str) else expect(body["stop"], list, "stop")
        if len(stops) > MAX_STOPS:
            raise invalid("stop", f"has more than {MAX_STOPS} strings")
        body["stop"] = [stop for stop in stops if expect(stop, str, "stop[]")]


def _check_constraints(body: JSON, origin: Request) -> None:
    form = optional(body, "response_format", dict, {})
    tools = body.get("tools") or [] if origin.kind == "chat" else []
    holders = [
        (body, "json_schema", "json_schema"),
        (form, "schema", "response_format.schema"),
        (
            optional(form, "json_schema", dict, {}, within="response_format"),
            "schema",
            "response_format.json_schema.schema",
        ),
        *((tool["function"], "parameters", f"tools[{index}].function.parameters") for index, tool in enumerate(tools)),
    ]
    for holder, key, param in holders:
        if holder.get(key) is not None:
            holder[key], relaxed = compilable(expect(holder[key], dict, param), param, is_tool=key == "parameters")
            if relaxed:
                origin.notes.setdefault("not_enforced", []).extend(relaxed)

    must_end = "json_schema" in body or form.get("type", "text") != "text"
    must_end = must_end or (bool(tools) and body.get("tool_choice") != "none")
    if text := optional(body, "grammar", str):
        try:
            must_end = not Grammar(text).always_goes_on or must_end
        except ValueError as error:
            raise invalid("grammar", f"is not valid: {error}") from None
    if must_end and body.get("ignore_eos"):
        raise invalid("ignore_eos", "can't be used with a schema, tools, or a grammar that can come to an end")
