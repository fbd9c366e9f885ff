"""Small chat templates, one for each kind of drift, and the messages that go through them."""

from pathlib import Path
from typing import Any

from warmslot.plugin import JSON, Message

FOLDER = Path(__file__).with_name("chat_templates")


def path_of(name: str) -> Path:
    return FOLDER / f"{name}.jinja"


def system(text: Any) -> Message:
    return {"role": "system", "content": text}


def user(text: Any) -> Message:
    return {"role": "user", "content": text}


def assistant(text: Any, **fields: Any) -> Message:
    return {"role": "assistant", "content": text, **fields}


def call(arguments: Any, identity: str = "c1", name: str = "save") -> JSON:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(text: Any, identity: str = "c1") -> Message:
    return {"role": "tool", "tool_call_id": identity, "content": text}
