"""Telling the model of a response schema. The server uses one only to constrain sampling."""

import orjson

from warmslot.plugin import JSON, SYSTEM_ROLES, Message, Request, text_of
from warmslot_plugins.repair.constraints import may_call

_BESIDE_TOOLS = "When you answer without calling a tool, write nothing but "
_MATCHING = "JSON that matches this schema: "


def state_beside_tools(request: Request) -> None:
    """The server's grammar allows either calls or a schema. The schema gives way, as an answer can be asked for again.

    It is stated in the system message, also while calls are off, so that an agent's loop keeps its prefix.
    """
    body = request.body
    messages = request.messages
    text = _BESIDE_TOOLS + _shape(body)
    if messages[0]["role"] not in SYSTEM_ROLES:
        messages.insert(0, {"role": "system", "content": text})
    elif _BESIDE_TOOLS not in text_of(messages[0]):  # A router may have stated it already.
        messages[0] = _extended(messages[0], text)
    field = "json_schema" if "json_schema" in body else "response_format"
    request.report_repair("schema_as_instruction", field)
    if may_call(body):
        del body[field]
        if not request.response_schemas[0].is_strict:
            request.report_not_enforced(field)


def show_descriptions(request: Request) -> None:
    """OpenAI's and Anthropic's APIs do so. At the end of the last message, a new schema leaves the chat warm."""
    wrapper = request.body.get("response_format", {}).get("json_schema")
    if not wrapper or not (wrapper.get("description") or b'"description":"' in request.response_schemas[0].encoded):
        return
    messages = request.messages
    last = -2 if messages[-1]["role"] == "assistant" and len(messages) > 1 else -1
    if _MATCHING not in text_of(messages[last]):  # A router may have shown it already.
        messages[last] = _extended(messages[last], f"Answer with {_shape(request.body)}")
        request.report_repair("schema_shown", "response_format")


def _shape(body: JSON) -> str:
    """From the body, where earlier plugins have had their say on the schema's text."""
    form = body.get("response_format", {})
    wrapper = form.get("json_schema") or {}
    schema = body.get("json_schema") or wrapper.get("schema") or form.get("schema")
    shape = _MATCHING + orjson.dumps(schema).decode() if schema else "a JSON object."
    return f"{shape}\n{wrapper['description']}" if wrapper.get("description") else shape


def _extended(message: Message, text: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": text}]}
    return message | {"content": f"{content}\n\n{text}" if content else text}
