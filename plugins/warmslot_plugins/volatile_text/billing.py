"""The line that Claude Code puts at the top of its system prompt, whose fields change with each session or turn."""

import re

from warmslot.plugin import Message, text_of
from warmslot_plugins.volatile_text.texts import INSTRUCTING, set_texts, texts_of

_HEADER = "x-anthropic-billing-header:"
# Gateways join the next block on with no line break, so the line ends with its last field.
_LINE = re.compile(rf"{_HEADER}(?: *[\w.-]{{1,64}}=(?:[^;\n]{{0,256}};|\S{{0,256}}))+[ \t]*\r?\n*")


def remove(messages: list[Message]) -> int:
    """Returns how many messages had one."""
    billed = [one for one in messages if one["role"] in INSTRUCTING and _LINE.search(text_of(one))]
    for message in billed:
        set_texts(message, [_LINE.sub("", text) for text in texts_of(message)])
        if not message["content"] and len(messages) > 1:
            messages.remove(message)
    return len(billed)
