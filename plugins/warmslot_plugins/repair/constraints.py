"""Pairs of constraints that the server can't compile together."""

from warmslot.plugin import JSON
from warmslot_plugins.repair.trials import Change, Trials

FIELDS = ("response_format", "json_schema", "grammar", "tool_choice", "parallel_tool_calls")


async def accepted(fields: JSON, trials: Trials) -> list[Change]:
    if not (fields.get("tools") and fields.get("grammar")) or await trials.accepts(fields):
        return []
    # A grammar that is refused on its own is the client's mistake, and it should hear of that.
    without_tools = {name: value for name, value in fields.items() if name not in ("tools", "tool_choice")}
    if not await trials.accepts(without_tools):
        return []
    if fields.get("tool_choice") == "required":
        return [Change("constraint_dropped", ["grammar"], {"grammar": None}, relaxes=True)]
    # The grammar says what the whole reply is, which leaves no room for a call.
    return [Change("calls_turned_off", ["tool_choice"], {"tool_choice": "none"})]


def dropped(fields: JSON) -> list[Change]:
    """For an assistant prefill that they do not allow. The model is not told, which leaves the prefix as it is."""
    places: list[str] = [name for name in ("response_format", "json_schema", "grammar") if name in fields]
    if fields.get("tool_choice") == "required":
        places.append("tool_choice")
    return [Change("constraint_dropped", places, dict.fromkeys(places), relaxes=True)] if places else []


def may_call(fields: JSON) -> bool:
    return bool(fields.get("tools")) and fields.get("tool_choice") != "none"
