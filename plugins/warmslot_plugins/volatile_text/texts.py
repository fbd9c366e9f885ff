"""Editing a message's text, whether it is a string or parts among images."""

from warmslot.plugin import Message


def texts_of(message: Message) -> list[str]:
    content = message.get("content") or ""
    return [part["text"] for part in content if part["type"] == "text"] if isinstance(content, list) else [content]


def set_texts(message: Message, texts: list[str]) -> None:
    """Replace what `texts_of` gave. A part that is left empty goes."""
    content = message.get("content")
    if isinstance(content, list):
        new = iter(texts)
        parts = [part | {"text": next(new)} if part["type"] == "text" else part for part in content]
        message["content"] = [part for part in parts if part.get("text") != ""] or ""
    else:
        message["content"] = texts[0]


def surround(message: Message, before: str = "", after: str = "") -> None:
    """Add text at either end. Parts need no whitespace between them."""
    content = message.get("content")
    if isinstance(content, list):
        head, tail = ([{"type": "text", "text": text.strip()}] if text else [] for text in (before, after))
        message["content"] = [*head, *content, *tail]
    else:
        message["content"] = before + (content or "") + after
