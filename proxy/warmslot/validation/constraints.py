"""Checking what constrains a reply: schemas, tools and grammars."""

from warmslot.plugin import JSON, Request
from warmslot.validation.fields import invalid
from warmslot.validation.grammar_cost import affordable
from warmslot.validation.reply_schemas import take_response_schemas, take_tool_schemas
from warmslot.validation.schema_cost import bound_schemas


def check_constraints(body: JSON, origin: Request) -> None:
    form = body.get("response_format", {})
    tools = body.get("tools", []) if origin.kind == "chat" else []
    if tools:
        take_tool_schemas(origin)
    take_response_schemas(origin)
    bound_schemas(origin)

    must_end = "json_schema" in body or form.get("type", "text") != "text"
    must_end = must_end or (bool(tools) and body.get("tool_choice") != "none")
    if body.get("grammar"):
        try:
            body["grammar"], always_goes_on = affordable(body["grammar"])
        except ValueError as error:
            raise invalid("grammar", f"is not valid: {error}") from None
        must_end = must_end or not always_goes_on
    if must_end and body.get("ignore_eos"):
        raise invalid("ignore_eos", "can't be used with a schema, tools, or a grammar that can come to an end")
