"""What the translations into chat have in common."""

from collections.abc import Iterable
from typing import Literal

import orjson
from pydantic import Field

from warmslot.plugin import JSON, Message, Request, Typed, attachments
from warmslot.validation.fields import invalid

ONE_CHOICE = {"n": 1, "echo": False}
"""These APIs have no choices, and echo no assistant prefill."""
_UNREADABLE = "unreadable"


class SchemaFormat(Typed):
    type: Literal["json_schema"] = "json_schema"
    definition: JSON = Field(alias="schema")
    description: str = ""
    strict: bool = False

    def for_chat(self) -> JSON:
        labels = self.model_dump(include={"description", "strict"}, exclude_defaults=True)
        return {"type": "json_schema", "json_schema": labels | {"schema": self.definition}}


def function_tool(name: str, description: str, parameters: JSON | None, *, strict: bool = False) -> JSON:
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": True} if strict else function}


def function_call(identity: str, name: str, arguments: str) -> JSON:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_choice(name: str) -> JSON:
    return {"type": "function", "function": {"name": name}}


def text_part(text: str) -> JSON:
    return {"type": "text", "text": text}


def image_part(url: str) -> JSON:
    return {"type": "image_url", "image_url": {"url": url}}


def file_part(data: str, name: str = "") -> JSON:
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def as_json(value: object) -> str:
    """For a value that a client should have sent as a string."""
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def audio_part(url: str) -> JSON:
    """llama-server takes a data URL for an image, but sound only as bare base64."""
    source = {"data": url.partition(",")[2]} if url.startswith("data:") else {"url": url}
    return {"type": "input_audio", "input_audio": source}


def as_content(parts: Iterable[JSON]) -> str | list[JSON]:
    """Text alone becomes one string, joined as llama-server would join it."""
    parts = list(parts)
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def unreadable_part(what: str, param: str, problem: str) -> JSON:
    """A part that no model can be given, such as a file on a vendor's servers. `replace_unreadable` takes it out."""
    return {"type": _UNREADABLE, _UNREADABLE: (what, param, problem)}


def replace_unreadable(messages: list[Message], origin: Request) -> None:
    for attachment in attachments(messages):
        found = attachment.part.get(_UNREADABLE)
        if isinstance(found, tuple):  # No client can send a tuple.
            what, param, problem = found
            if attachment.is_new:
                raise invalid(param, problem)
            attachment.leave_out(origin, what, "it can't be read here")
