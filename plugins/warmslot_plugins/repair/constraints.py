"""Pairs of constraints that the server can't compile together."""

import orjson

from warmslot.plugin import JSON
from warmslot_plugins.repair.trials import Change, Trials

FIELDS = ("response_format", "json_schema", "grammar", "tool_choice", "parallel_tool_calls")


async def accepted(fields: JSON, trials: Trials) -> list[Change]:
    if not fields.get("tools") or await trials.accepts(fields):
        return []
    # A schema or grammar that is refused on its own is the client's mistake, and it should hear of that.
    if not await trials.accepts(
        {name: value for name, value in fields.items() if name not in ("tools", "tool_choice")}
    ):
        return []
    if not fields.get("grammar"):
        return without_schema(fields)
    if fields.get("tool_choice") == "required":
        return [Change("constraint_dropped", ["grammar"], {"grammar": None}, relaxes=True)]
    # The grammar says what the whole reply is, which leaves no room for a call.
    return [Change("calls_turned_off", ["tool_choice"], {"tool_choice": "none"})]


def without_schema(fields: JSON) -> list[Change]:
    """Beside tools, the schema gives way: an agent can check an answer and ask again, but can't do without calls."""
    form = fields.get("response_format") or {}
    given = {"json_schema": "json_schema" in fields, "response_format": form.get("type", "text") != "text"}
    places = [name for name, is_given in given.items() if is_given]
    if not (places and may_call(fields)):
        return []
    schema = fields.get("json_schema") or form.get("schema") or (form.get("json_schema") or {}).get("schema")
    shape = f"JSON that matches this schema: {orjson.dumps(schema).decode()}" if schema else "a JSON object."
    instruction = f"When you answer without calling a tool, write nothing but {shape}"
    return [Change("schema_as_instruction", places, dict.fromkeys(places), relaxes=True, instruction=instruction)]


def dropped(fields: JSON) -> list[Change]:
    """For an assistant prefill that they do not allow. The model is not told, which leaves the prefix as it is."""
    places: list[str] = [name for name in ("response_format", "json_schema", "grammar") if name in fields]
    places += ["tool_choice"] * (fields.get("tool_choice") == "required")
    return [Change("constraint_dropped", places, dict.fromkeys(places), relaxes=True)] if places else []


def may_call(fields: JSON) -> bool:
    return bool(fields.get("tools")) and fields.get("tool_choice") != "none"
