"""Finding a history in a message that quotes it as a transcript, with lines such as `[User]: Hello`."""

import re
from collections.abc import Iterator

from warmslot.plugin import Message, reasoning_of, text_of

STAND_IN = "(The conversation above)"
MIN_KNOWN_SHARE = 0.8
_LABEL = re.compile(r"\[[\w ]{1,40}\]: ")


def without_quote(text: str, history: list[Message]) -> str | None:
    """The text with a stand-in for its transcript of the history. None if it holds none.

    Lines of the transcript that the history lacks, such as the newest results, stay.
    """
    known = {_solid(line) for said in _texts(history) for line in said.split("\n")}
    lines = text.split("\n")
    labels = list(map(_label_of, lines))
    is_known = [_solid(line.removeprefix(label)) in known for line, label in zip(lines, labels, strict=True)]
    starts = [index for index, label in enumerate(labels) if label and is_known[index]]
    if len({labels[index] for index in starts}) < 2:
        return None  # A question alone could be anyone's.
    start = starts[0]
    end = next((index for index in range(starts[-1], len(lines)) if not is_known[index]), len(lines))
    unknown = [lines[index] for index in range(start, end) if not is_known[index]]
    if sum(map(len, unknown)) > (1 - MIN_KNOWN_SHARE) * sum(map(len, lines[start:end])):
        return None
    return "\n".join([*lines[:start], STAND_IN, *unknown, *lines[end:]])


def _texts(history: list[Message]) -> Iterator[str]:
    yield ""
    for message in history:
        yield text_of(message)
        yield reasoning_of(message)
        for call in message.get("tool_calls") or ():
            yield f"{call['function']['name']}({call['function']['arguments']})"


def _label_of(line: str) -> str:
    label = _LABEL.match(line)
    return label[0] if label else ""


def _solid(line: str) -> str:
    """Clients respace arguments."""
    return "".join(line.split())
