"""Media of earlier turns. A client sends them again and again, so refusing one would end the conversation."""

import math
from collections.abc import Iterator, Sequence

from warmslot.plugin import Attachment, Message, Request, attachments

KINDS = {"image_url": "An image", "input_audio": "A recording", "input_video": "A video", "video_url": "A video"}
SEEN = frozenset(KINDS) - {"input_audio"}


def old_media(request: Request) -> Iterator[Attachment]:
    return (one for one in attachments(request.messages) if not one.is_new and one.part["type"] in KINDS)


def leave_out(attachment: Attachment, request: Request, why: str) -> None:
    attachment.leave_out(request, KINDS[attachment.part["type"]], why)


def leave_out_unusable(request: Request, limit: int) -> None:
    """Parts that hold nothing, and the oldest images past the limit: many at a time, so that prefixes hold."""
    old = list(old_media(request))
    for attachment in old:
        value = attachment.part.get(attachment.part["type"])
        data = value.get("url") or value.get("data") if isinstance(value, dict) else value
        if not (data and isinstance(data, str)):
            leave_out(attachment, request, "it holds no data")
    excess = sum(one.part["type"] == "image_url" for one in attachments(request.messages)) - limit
    step = max(limit // 2, 1)
    count = max(math.ceil(excess / step) * step, 0)
    images = [one for one in old if one.part["type"] == "image_url"]
    for attachment in images[:count]:
        leave_out(attachment, request, "the conversation has too many")


def this_turn(messages: Sequence[Message]) -> Sequence[Message]:
    """What the user last said, and the calls and results that have followed."""
    has_question = False
    for index in reversed(range(len(messages))):
        has_question = has_question or messages[index]["role"] == "user"
        if has_question and messages[index]["role"] == "assistant":
            return messages[index + 1 :]
    return messages
