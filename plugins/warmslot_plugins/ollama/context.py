"""Generate's `context`: numbers that a client sends back to go on with a conversation.

Ollama's are token ids, which would bypass the template and the plugins. Clients never look inside, so ours spell
the messages as JSON, four ASCII characters to a number. Nothing is stored, and each number fits an int32.
"""

import json
import struct
from collections.abc import Sequence

import orjson

from warmslot.plugin import JSON, RequestError
from warmslot_plugins.ollama.bodies import ChatBody, ChatMessage

WIDTH = 4


def encode(messages: Sequence[JSON]) -> list[int]:
    text = json.dumps(messages, separators=(",", ":")).encode("ascii")
    text += b" " * (-len(text) % WIDTH)
    return list(struct.unpack(f">{len(text) // WIDTH}I", text))


def decode(numbers: Sequence[int]) -> list[ChatMessage]:
    try:
        return ChatBody.read({"messages": orjson.loads(struct.pack(f">{len(numbers)}I", *numbers) or b"[]")}).messages
    except (struct.error, orjson.JSONDecodeError, RequestError):
        message = "`context` must be one that Warmslot returned, unchanged. Leave it out to start a conversation."
        raise RequestError(message, code="invalid_value", param="context") from None
