"""The text with which a template ends the model's turn and starts the user's."""

import logging
import re

from warmslot.plugin import JSON, Message, Model, RequestError

log = logging.getLogger(__name__)

MIN_LENGTH = 5
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]")
_QUESTION: Message = {"role": "user", "content": "Qz0"}
_ANSWER: Message = {"role": "assistant", "content": "Qz1"}


async def turn_marker(model: Model) -> str | None:
    """None if it holds a control token: the model then ends its turn with that, and the same letters are only text.

    Also warns of a template that does not suit the model, the usual cause of a reply that never ends.
    """
    if model.template is None:
        log.warning("%s has no chat template of its own, so it may not know when to stop.", model.name)
    delimiter = await _between(model, [_QUESTION, _ANSWER, {"role": "user", "content": "Qz2"}], "Qz1", "Qz2")
    tags = _TAG.findall(delimiter)
    ordinary = [tag for tag in dict.fromkeys(tags) if len(await model.tokenize(tag)) > 1]
    if ordinary:
        log.warning(
            "%s: the chat template's %s is not a special token of the model. Is it the right template?",
            model.name,
            " and ".join(ordinary),
        )
    if await model.tokenize(delimiter) != await model.tokenize(delimiter, special=False):
        return None
    marker = delimiter.rstrip()
    # Some templates use the same text between the parts of one reply.
    inside = await _between(model, [_QUESTION, _ANSWER | {"reasoning_content": "Qz3"}], "Qz3", "Qz1")
    return marker if len(marker.strip()) >= MIN_LENGTH and marker not in inside else None


async def _between(model: Model, messages: list[JSON], start: str, end: str) -> str:
    try:
        text = await model.render({"messages": messages})
    except RequestError:
        return ""
    between, found, _ = text.partition(start)[2].partition(end)
    return between if found else ""
