"""The line that Claude Code puts at the top of its system prompt, whose fields change with each session or turn."""

import re

from warmslot.plugin import Message, preamble_of
from warmslot_plugins.volatile_text.texts import set_texts, texts_of

_FIELD = r"[\w.-]{1,64}=[^;\s]{0,256}"
# Gateways join the next block on with no line break, so the line may end with a field's semicolon.
_LINE = re.compile(rf"x-anthropic-billing-header:(?: *{_FIELD}(?:;|(?=[ \t]*\r?$)))+[ \t]*\r?\n*", re.MULTILINE)


def remove(messages: list[Message]) -> int:
    """Only where it opens a block of the system prompt: elsewhere, it is being talked about. Returns how many went."""
    count = 0
    for message in preamble_of(messages):
        texts = texts_of(message)
        lines = [_LINE.match(text) for text in texts]
        if not any(lines):
            continue
        count += 1
        set_texts(message, [text[line.end() :] if line else text for text, line in zip(texts, lines, strict=True)])
        if not message["content"] and len(messages) > 1:
            messages.remove(message)
    return count
