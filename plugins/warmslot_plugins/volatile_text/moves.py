"""Keeping text that a client moves along with the conversation where the slot already holds it."""

from collections import Counter
from typing import NamedTuple

from warmslot.plugin import SYSTEM_ROLES, has_media
from warmslot_plugins.volatile_text.history import Entry, History, Placement, digest
from warmslot_plugins.volatile_text.texts import surround, texts_of

MAX_MESSAGES = 16
"""Only the newest that could move are followed."""


class _Spot(NamedTuple):
    after: str

    offset: int
    """How many messages stand between that reply and it, instructions aside."""

    place: str


def put_messages_back(history: History, before: Placement | None, now: Placement) -> list[Entry]:
    """A message that now stands further on than on the last turn goes back. Returns those that did."""
    entries = history.entries
    moved = []
    replies = {"": -1} | {entry.place: number for number, entry in enumerate(entries) if entry.role == "assistant"}
    copies = Counter(entry.steady for entry in entries)
    # One that is there twice has been said again, not moved.
    for entry in [one for one in _movable(history) if copies[one.steady] == 1][-MAX_MESSAGES:]:
        since_reply = entries[_start(entries, entry.after) : entries.index(entry)]
        offset = sum(other.role not in SYSTEM_ROLES for other in since_reply)
        spot = _Spot(entry.after, offset, entry.place)
        was = _Spot(*before.messages.get(entry.steady, spot)) if before else spot
        if was.after in replies and (replies[was.after], was.offset) < (replies[spot.after], spot.offset):
            entries.remove(entry)
            entries.insert(_index(entries, was), entry)
            spot = was
            entry.after = was.after
            entry.place = was.place
            moved.append(entry)
        now.messages[entry.steady] = list(spot)
    return moved


def _movable(history: History) -> list[Entry]:
    """Instructions, and users' messages that come with another: a lone one is what the next reply answers."""
    users = Counter(entry.after for entry in history.entries if entry.role == "user")
    return [
        entry
        for entry in history.entries
        if not has_media(entry.message)
        and (
            entry.role in SYSTEM_ROLES
            or (entry.role == "user" and users[entry.after] > 1 and entry is not history.asked[-1])
        )
    ]


def _start(entries: list[Entry], reply: str) -> int:
    return next((number + 1 for number, entry in enumerate(entries) if entry.place == reply), 0)


def _index(entries: list[Entry], spot: _Spot) -> int:
    left = spot.offset
    for index in range(_start(entries, spot.after), len(entries)):
        left -= entries[index].role not in SYSTEM_ROLES
        if left < 0 or entries[index].role == "assistant":
            return index
    return len(entries)


def put_reminders_back(history: History, before: Placement | None, now: Placement, *, room: int) -> int:
    """Blocks that have left the ends of a user's message return, if the request still holds them elsewhere.

    The client counts its context without these copies, so they get at most `room` characters. Returns how many
    messages got some.
    """
    blocks = {digest(one.text): one.text for entry in history.entries for one in entry.values if one.kind == "block"}
    users = [entry for entry in history.asked if entry.role == "user"]
    restored = 0
    for entry in users:
        ends = before and before.reminders.get(entry.place)
        if ends and not entry.values and all(name in blocks for end in ends for name in end[1::2]):
            head, tail = ("".join(blocks.get(piece, piece) for piece in end) for end in ends)
            room -= len(head) + len(tail)
            if room >= 0:
                surround(entry.message, head, tail)
                now.reminders[entry.place] = ends
                restored += 1
    newest_ends = _ends(users[-1]) if users else None
    if newest_ends:
        now.reminders[users[-1].place] = newest_ends
    return restored


def _ends(entry: Entry) -> list[list[str]] | None:
    """What stands before and after the message's own text: whitespace, a block's digest, whitespace, and so on."""
    blocks = [value.text for value in entry.values if value.kind == "block"]
    pieces = []
    rest = "\n".join(texts_of(entry.message))
    for block in blocks:
        text, _, rest = rest.partition(block)
        pieces += [text, digest(block)]
    pieces.append(rest)
    own = [number for number in range(0, len(pieces), 2) if pieces[number].strip()]
    if not blocks or len(own) != 1:
        return None
    (at,) = own
    text = pieces[at]
    head = [*pieces[:at], text[: len(text) - len(text.lstrip())]]
    tail = [text[len(text.rstrip()) :], *pieces[at + 1 :]]
    return [end if len(end) > 1 else [] for end in (head, tail)]
