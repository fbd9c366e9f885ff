"""Putting each reply back into the template's text as the slot holds it.

The template's text is read as gap, reply, gap, reply, ... tail. A gap is what the client's messages became;
it is known by its checksum, and ends where a reply begins. A reply ends at the template's turn delimiter. Whatever
can't be located beyond doubt is left as the template wrote it.
"""

import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from xxhash import xxh3_128_hexdigest

from warmslot.plugin import Message, text_of

ENDING_CHARS = 32
_SPACE = re.compile(r"\s*")
_INVISIBLE = re.compile(r"[\u2060-\u206f]")
_PLAIN_WORDS = re.compile(r"[A-Za-z0-9][A-Za-z0-9 ]{0,30}[A-Za-z0-9]|\w")


def squash(text: str) -> str:
    """Templates and parsers treat whitespace freely, and escaping adds invisible marks, so comparisons skip both."""
    return _INVISIBLE.sub("", "".join(text.split()))


def common_start(*texts: str) -> str:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in columns)


class Gap(NamedTuple):
    length: int
    ending: str
    checksum: str

    @classmethod
    def of(cls, text: str) -> Self:
        text = text.lstrip()
        return cls(len(text), text[-ENDING_CHARS:], xxh3_128_hexdigest(text.encode()))

    def end_in(self, text: str, start: int) -> int | None:
        """Where this gap ends, if it stands in `text` at `start`."""
        start = _past_space(text, start)
        end = start + self.length
        is_likely = end <= len(text) and text.endswith(self.ending, start, end)
        return end if is_likely and xxh3_128_hexdigest(text[start:end].encode()) == self.checksum else None


@dataclass(slots=True, kw_only=True)
class RawReply:
    """A reply as its slot saw it."""

    message: Message
    reasoning: str
    gap: Gap

    lead: str
    """The markup that closed the message before. Some templates spell it otherwise once it is not the last."""

    text: str
    """The generation prompt, and what the model wrote."""

    delimiter: Callable[[], Awaitable[str]]


@dataclass(frozen=True, slots=True)
class Spliced:
    text: str
    tail: str

    untouched: list[str]
    """All of the template's text that was not replaced."""


async def splice(rendered: str, replies: Sequence[RawReply], *, keep_reasoning: bool) -> Spliced:
    pieces: list[str] = []
    untouched: list[str] = []
    copied = place = 0
    for reply in replies:
        start = reply.gap.end_in(rendered, place)
        if start is None:
            continue
        spoken = reply.lead + reply.text
        if rendered.startswith(spoken, start):
            place = start + len(spoken)
            continue
        end = _end_of(reply, rendered, start, await reply.delimiter())
        if end is None:
            continue
        if _is_cosmetic(reply, rendered[start:end]) or (keep_reasoning and not _is_moved(reply, rendered, start, end)):
            untouched.append(rendered[copied:start])
            pieces += [untouched[-1], spoken]
            copied = end
        place = end
    return Spliced("".join([*pieces, rendered[copied:]]), rendered[place:], [*untouched, rendered[copied:]])


def keeps_messages(spliced: Spliced, rendered: str, others: Sequence[Message]) -> bool:
    """The proof that no reply was taken to reach into a later message: each of those is still there."""
    matches = (_PLAIN_WORDS.search(text_of(message)) for message in others)
    samples = [match[0] for match in matches if match]
    kept = _count_in_order(samples, "\0".join(spliced.untouched))
    return kept == len(samples) or kept >= _count_in_order(samples, rendered)


def _end_of(reply: RawReply, rendered: str, start: int, delimiter: str) -> int | None:
    """Where, in the template's text, the model stopped writing."""
    if not delimiter.strip() or delimiter in reply.text:
        return None
    past_lead = start + len(reply.lead) if rendered.startswith(reply.lead, start) else start
    found = rendered.find(delimiter, past_lead)
    if found < 0:
        return None
    region = squash(rendered[start:found])
    written = squash(reply.text)
    solid_delimiter = squash(delimiter)
    calls = reply.message.get("tool_calls")
    if calls:
        # A call's closing syntax is part of the delimiter, and the model wrote it.
        sizes = range(1, len(solid_delimiter) + 1)
        overlap = max((size for size in sizes if written.endswith(solid_delimiter[:size])), default=0)
        if not overlap or not all(call["function"]["name"] in region for call in calls):
            return None
    else:
        ending = squash(text_of(reply.message))[-ENDING_CHARS:]
        after = written.rpartition(ending)[2] if ending else ""
        if ending not in written or not region.endswith(ending) or not solid_delimiter.startswith(after):
            return None
        overlap = len(after)
    end = found
    for _ in range(overlap):
        end = _past_space(rendered, end) + 1
    # Whitespace that both the model and the template put there is kept once.
    trailing = reply.text[len(reply.text.rstrip()) :]
    return end + len(common_start(trailing, rendered[end : end + ENDING_CHARS]))


def _is_cosmetic(reply: RawReply, region: str) -> bool:
    """Whether the template shows all that the model said. Counting copes with reasoning that echoes the rest."""
    shown = squash(region)
    written = squash(reply.lead + reply.text)
    reasoning = squash(reply.reasoning)
    has_reasoning = not reasoning or shown.count(reasoning) >= max(written.count(reasoning), 1)
    return has_reasoning and squash(text_of(reply.message)) in shown


def _is_moved(reply: RawReply, rendered: str, start: int, end: int) -> bool:
    """Whether the template puts a call's accompanying text later, where it would then stand twice."""
    content = text_of(reply.message).strip()
    is_missing = bool(reply.message.get("tool_calls")) and squash(content) not in squash(rendered[start:end])
    return is_missing and rendered.find(content, end) >= 0


def _past_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _count_in_order(samples: Sequence[str], text: str) -> int:
    count = place = 0
    for sample in samples:
        found = text.find(sample, place)
        if found >= 0:
            count += 1
            place = found + len(sample)
    return count
