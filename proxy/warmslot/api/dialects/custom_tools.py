"""OpenAI's custom tools, which take free text. llama-server knows only functions, so each gets one string."""

import orjson

from warmslot.plugin import JSON, Request

_FREE_TEXT = "input"


def custom_parameters(grammar: str | None, origin: Request, param: str) -> JSON:
    """The grammar, which stood at `param`, is only shown to the model: the server reads neither Lark nor regex."""
    text: JSON = {"type": "string"}
    if grammar:
        text["description"] = f"Text that follows this grammar:\n{grammar}"
        origin.report_not_enforced(param)
    return {"type": "object", "properties": {_FREE_TEXT: text}, "required": [_FREE_TEXT]}


def custom_arguments(text: str) -> str:
    return orjson.dumps({_FREE_TEXT: text}).decode()


def custom_input(arguments: str) -> str:
    """A call that was cut short gives what there is of it."""
    try:
        text = orjson.loads(arguments)[_FREE_TEXT]
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return arguments
    return text if isinstance(text, str) else arguments
