"""Refusing more text than any model can read, before the steps that would copy and search it on the event loop."""

from typing import Any

from warmslot.errors import RequestError
from warmslot.plugin import JSON
from warmslot.validation.json_size import characters_in

MAX_HISTORY = 2**23
"""Characters of the messages or the prompt. It is above any context, as `overflow` may be set to trim them."""
MAX_REST = 2**21
"""Of all other fields together, such as `tools`."""
CHARACTERS_A_TOKEN = 4

_HISTORY = ("messages", "prompt", "input", "instructions", "system", "input_prefix", "input_suffix", "input_extra")
_CHAT_MEDIA = ("image_url", "input_audio", "input_video", "video_url", "file", "multimodal_data", "image_data")
_MEDIA = frozenset({*_CHAT_MEDIA, "audio_url", "file_data", "source"})
"""Both hold the names of every built-in API."""


def check_text_size(body: JSON, context: int | None) -> None:
    """`context` is that of the model that was named, if it is known."""
    history = sum(_text_in(body.get(name)) for name in _HISTORY)
    rest = sum(characters_in([name, value]) for name, value in body.items() if name not in {*_HISTORY, *_MEDIA})
    if history > MAX_HISTORY and context:
        raise RequestError.context_overflow(history // CHARACTERS_A_TOKEN, context)
    if history > MAX_HISTORY:
        raise too_much_text("The prompt", history, MAX_HISTORY)
    if rest > MAX_REST:
        raise too_much_text("Beside its messages, the request", rest, MAX_REST)


def too_much_text(what: str, characters: int, limit: int) -> RequestError:
    message = f"{what} is too long for any model's maximum context length: {characters} characters > {limit} maximum."
    return RequestError(message, code="context_length_exceeded")


def _text_in(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(name) + _text_in(member) for name, member in value.items() if name not in _MEDIA)
    if isinstance(value, list):
        return sum(map(_text_in, value))
    return characters_in(value)
