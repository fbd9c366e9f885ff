"""Tools that were found in a history. Messages only names them there, so they lose their definitions with `tools`."""

from warmslot.plugin import IN_HISTORY, JSON, Message, definition_of


def named_only(history: list[Message], body: JSON) -> list[Message]:
    """The history as it reads in a request that has no tools. A message that defines none stays the same object."""
    names = {definition_of(tool): tool["function"]["name"] for tool in body.get("tools") or () if IN_HISTORY in tool}
    return [_named(message, names) for message in history] if names else history


def _named(message: Message, names: dict[str, str]) -> Message:
    text = message.get("content")
    if message["role"] == "assistant" or not isinstance(text, str):
        return message
    for definition, name in names.items():
        text = text.replace(definition, name)
    return message if text == message["content"] else message | {"content": text}
