"""Ollama's messages and tool calls as OpenAI's, and back."""

from collections.abc import Iterator, Sequence

import orjson

from warmslot.plugin import JSON, Message
from warmslot_plugins.ollama.bodies import ChatMessage


def to_openai(history: Sequence[ChatMessage]) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[JSON] = []
    for place, sent in enumerate(history):
        message: Message = {"role": sent.role.lower(), "content": content_of(sent.content, sent.images)}
        if sent.thinking:
            message["reasoning_content"] = sent.thinking
        if sent.tool_calls:
            message["tool_calls"] = list(_calls(sent, place))
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool":
            message |= _take_call(sent, unanswered)
        messages.append(message)
    return messages


def content_of(text: str, images: Sequence[str]) -> str | list[JSON]:
    """Ollama puts the images first. The type that a data URI declares is never looked at."""
    urls = [image if image.startswith("data:") else f"data:image/png;base64,{image}" for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*parts, {"type": "text", "text": text}] if parts else text


def whole_calls(calls: Sequence[JSON]) -> list[JSON]:
    """Ollama's `arguments` are an object, so it has no form for a call that was cut short."""
    whole = []
    for index, call in enumerate(calls):
        text = call["function"]["arguments"] or "{}"
        try:
            is_object = isinstance(orjson.loads(text), dict)
        except orjson.JSONDecodeError:
            continue
        if is_object:
            # As written, or a long integer would become a float. A stream has one object a line.
            arguments = orjson.Fragment(text.replace("\n", " ").replace("\r", " "))
            function = {"index": index, "name": call["function"]["name"], "arguments": arguments}
            whole.append({"id": call["id"], "function": function})
    return whole


def _calls(sent: ChatMessage, place: int) -> Iterator[JSON]:
    for index, call in enumerate(sent.tool_calls):
        function = {"name": call.function.name, "arguments": orjson.dumps(call.function.arguments).decode()}
        # Most clients keep no id. Ours must be the same on every turn, and Mistral's templates want nine characters.
        yield {"id": call.id or f"c{place:05}{index:03}", "type": "function", "function": function}


def _take_call(result: ChatMessage, unanswered: list[JSON]) -> JSON:
    """A result answers the call with its id, or else the first with its tool's name, or else the first."""
    candidates = [
        *(call for call in unanswered if call["id"] == result.tool_call_id),
        *(call for call in unanswered if call["function"]["name"] == result.tool_name),
        *unanswered,
    ]
    if not candidates:
        return {"tool_call_id": result.tool_call_id or None, "name": result.tool_name or None}
    unanswered.remove(candidates[0])
    return {"tool_call_id": candidates[0]["id"]}
