"""The parts of a chat that are not text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from warmslot.plugin.messages import JSON, SYSTEM_ROLES, Message
from warmslot.plugin.request import Request


class Picture(str):
    """A data URI, or bare base64, that can stand wherever a request holds an image.

    It knows its digest and size, so that Warmslot need not read megabytes at each step to tell it from other
    images, and can price a new image by an earlier one of the same size.
    """

    digest: str
    """32 hexadecimal digits, equal only for equal files."""

    size: tuple[int, int]
    """Width and height in pixels."""

    def __new__(cls, text: str, digest: str, size: tuple[int, int]) -> Self:
        picture = super().__new__(cls, text)
        picture.digest = digest
        picture.size = size
        return picture

    def __reduce__(self) -> tuple[type[Self], tuple[str, str, tuple[int, int]]]:
        return type(self), (str(self), self.digest, self.size)

    def __deepcopy__(self, _memo: object) -> Self:
        return self


@dataclass(frozen=True, slots=True)
class Attachment:
    part: JSON

    place: str
    """As in `messages[2].content[0]`."""

    is_new: bool
    """Whether the user has just attached it. Only then does a refusal help: the rest comes again on every turn."""

    def replace(self, text: str) -> None:
        self.part.clear()
        self.part.update(type="text", text=text)

    def leave_out(self, request: Request, what: str, why: str) -> None:
        """Put a note such as `[An image was left out: this model can't see.]` in its place, and report that."""
        self.replace(f"[{what} was left out: {why}.]")
        request.report_repair("left_out", self.place)


def attachments(messages: Sequence[Message]) -> Iterator[Attachment]:
    newest = _newest_from_user(messages)
    for index, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, list):
            for number, part in enumerate(content):
                if part.get("type") != "text":
                    yield Attachment(part, f"messages[{index}].content[{number}]", index == newest)


def _newest_from_user(messages: Sequence[Message]) -> int | None:
    """The last message, apart from a prefill and instructions, if the user wrote it."""
    for index in reversed(range(len(messages))):
        role = messages[index].get("role")
        if role in SYSTEM_ROLES or (role == "assistant" and index == len(messages) - 1):
            continue
        # Chat has no images in tool results, so agents put those in a user message straight after.
        is_for_tool = index > 0 and messages[index - 1].get("role") == "tool"
        return index if role == "user" and not is_for_tool else None
    return None
