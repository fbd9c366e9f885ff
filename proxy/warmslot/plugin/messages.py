"""Reading OpenAI chat messages, which clients spell in several ways."""

import itertools
from collections.abc import Iterable
from typing import Any, TypeAlias

import orjson

JSON: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
SYSTEM_ROLES = ("system", "developer")
IN_HISTORY = "defined_in_history"
"""The key that marks a tool whose definition stands in a message. It may be called, and the template omits it."""


def listed_tools(body: JSON) -> list[JSON]:
    """The tools that the template shows, near the prompt's start."""
    return [tool for tool in body.get("tools") or () if IN_HISTORY not in tool]


def definition_of(tool: JSON) -> str:
    """The text that stands in a message for a tool that is `IN_HISTORY`."""
    shown = {key: tool["function"].get(key) for key in ("name", "description", "parameters")}
    return f"You may now call this tool:\n{orjson.dumps(shown).decode()}"


def preamble_of(messages: Iterable[Message]) -> list[Message]:
    """The system messages that open a chat."""
    return list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def has_media(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] != "text" for part in content)


def text_of(message: Message) -> str:
    """A message's text, with its text parts joined as llama-server joins them."""
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if part.get("type") == "text")
    return content or ""


def reasoning_of(message: Message) -> str:
    """A message's reasoning, under whichever name the client sent it."""
    for name in REASONING_FIELDS:
        value = message.get(name)
        if value and isinstance(value, str):
            return value
    return ""
