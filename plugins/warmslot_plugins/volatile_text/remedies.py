"""The settings that might have kept two prompts from parting, and a measure of whether they do."""

import copy
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

import orjson

from warmslot.plugin import JSON, SYSTEM_ROLES, Change, Message, Remedy, Request, common_length, preamble_of, text_of
from warmslot_plugins.volatile_text.clocks import CLOCK

MAX_CHARS = 256 * 1024
"""Of each request's text. No more is searched for tags and clocks."""
MAX_TAGS = 4
WORTHWHILE_CHARS = 400
"""A setting must keep this much, or else half of the miss."""
WELL_KNOWN_TAGS = {"system-reminder", "context"}
"""Naming these gives nothing of a prompt away."""
LEARNS_SLOWLY = "It takes effect from the third such prompt"

_TAG = re.compile(r"</([\w:-]{1,40})>")
_LABEL = re.compile(r"(?:[A-Za-z][\w-]{0,30} ){0,2}[A-Za-z][\w-]{0,30}(?:: |=)")


def candidates(change: Change, present: JSON) -> Iterator[Remedy]:
    """Those that alter least of a prompt come first."""
    tags = present["tags"]
    patterns = present["patterns"]
    old = _texts(change.earlier)
    new = _texts(change.later)
    ticks = {} if present["clocks"] or _clocks(old) == _clocks(new) else {"clocks": True}
    if ticks:
        yield Remedy(ticks)
    for found in (_document_tags(old, new), _changing_tags(old, new)):
        names = [name for name in found if name not in tags][:MAX_TAGS]
        if names:
            yield Remedy(ticks | {"tags": [*tags, *names]}, quotes=not WELL_KNOWN_TAGS.issuperset(names))
    if not present["learn"]:
        yield Remedy({"learn": True}, LEARNS_SLOWLY)
    pattern = _labelled_value(old, new)
    if pattern and pattern not in patterns:
        yield Remedy(ticks | {"patterns": [*patterns, pattern]}, quotes=True)


async def kept_chars(change: Change, rewrite: Callable[[Request], Awaitable[object]], *, teaches: bool) -> int:
    """How much further the two prompts agree once `rewrite` has had both."""
    earlier = change.earlier
    later = change.later
    lessons = [replace(later, body=later.body | {"messages": _turn_before(change)})] if teaches else []
    copies = [replace(one, body=copy.deepcopy(one.body), pinned=[], state={}) for one in (*lessons, earlier, later)]
    for request in copies:
        await rewrite(request)
    return _agreement(*copies[-2:]) - _agreement(earlier, later)


def best(gains: list[tuple[int, Remedy]], change: Change) -> Remedy | None:
    """The first that does nearly as well as any, and that may be shown if there is a choice."""
    enough = max([min(change.missed_chars / 2, WORTHWHILE_CHARS), *(0.8 * gain for gain, _ in gains)])
    good = (remedy for gain, remedy in gains if gain >= enough)
    return min(good, key=lambda remedy: remedy.quotes and not change.may_quote, default=None)


def _turn_before(change: Change) -> list[Message]:
    """The earlier request as it might have been a turn before, had its system prompt changed then too."""
    rest = _split(change.earlier)[1]
    last_reply = max((at for at, message in enumerate(rest) if at and message["role"] == "assistant"), default=None)
    return [*_split(change.later)[0], *rest[:last_reply]]


def _agreement(earlier: Request, later: Request) -> int:
    return common_length(_spelled(earlier), _spelled(later))


def _spelled(request: Request) -> bytes:
    """In the order of most templates."""
    preamble, rest = _split(request)
    return orjson.dumps([list(map(text_of, preamble)), request.body["tools"], rest])


def _split(request: Request) -> tuple[list[Message], list[Message]]:
    preamble = preamble_of(request.messages)
    return preamble, request.messages[len(preamble) :]


def _texts(request: Request) -> list[tuple[str, str]]:
    """Each message's role and text."""
    texts = []
    room = MAX_CHARS
    for message in request.messages:
        text = "" if message["role"] == "assistant" else text_of(message)[:room]
        texts.append((message["role"], text))
        room -= len(text)
    return texts


def _clocks(texts: list[tuple[str, str]]) -> list[str]:
    return [clock for role, text in texts if role in SYSTEM_ROLES for clock in CLOCK.findall(text)]


def _first_change(old: list[tuple[str, str]], new: list[tuple[str, str]]) -> tuple[str, str]:
    return next(((was, now) for (_, was), (_, now) in zip(old, new, strict=False) if was != now), ("", ""))


def _document_tags(old: list[tuple[str, str]], new: list[tuple[str, str]]) -> list[str]:
    """The tag of the longest block that has gone, unchanged, from one newest message to the next."""
    was, now = (next((text for role, text in reversed(texts) if role == "user"), "") for texts in (old, new))
    names = list(dict.fromkeys(_TAG.findall(was)))[: 16 * MAX_TAGS]
    blocks = {name: was.rpartition(f"</{name}>")[0].rpartition(f"<{name}")[2] for name in names}
    moved = [name for name, block in blocks.items() if block and block in now]
    return sorted(moved, key=lambda name: len(blocks[name]))[-1:]


def _changing_tags(old: list[tuple[str, str]], new: list[tuple[str, str]]) -> list[str]:
    """Those whose blocks differ in the first message that does, less any that merely encloses another."""
    texts = _first_change(old, new)
    names = list(dict.fromkeys(_TAG.findall("".join(texts))))[: 16 * MAX_TAGS]
    blocks = {name: [text.partition(f"<{name}")[2].rpartition(f"</{name}>")[0] for text in texts] for name in names}
    changing = {name: "".join(pair) for name, pair in blocks.items() if pair[0] != pair[1]}
    return [name for name, text in changing.items() if not changing.keys() & set(_TAG.findall(text)) - {name}]


def _labelled_value(old: list[tuple[str, str]], new: list[tuple[str, str]]) -> str | None:
    """A pattern for the value in a `Name: value` that changed. Other changes are likely to be real edits."""
    was, now = _first_change(old, new)
    at = common_length(was, now)
    labels = _LABEL.findall(was[max(at - 120, 0) : at].rpartition("\n")[2])
    if not labels:
        return None
    is_one_word = " " not in was[:at].rpartition(labels[-1])[2]
    ends = {text[at:].partition("\n")[0].partition(" ")[2] for text in (was, now)}
    value = r"\S+" if is_one_word and len(ends) == 1 else ".+"
    return f"(?<={labels[-1]}){value}"
