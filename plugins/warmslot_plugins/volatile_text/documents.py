"""Keeping a document that a chat app attaches to each newest message in the message that first had it.

Such an app also wraps the newest question in instructions, and sends it bare on later turns. So that message is known
by the reply before it, and not by its text. The document moves with the side of the wrapping that stays the same.
"""

from typing import NamedTuple

from warmslot.plugin import Storage, text_of
from warmslot_plugins.volatile_text.history import Entry, History, Value, digest
from warmslot_plugins.volatile_text.texts import set_texts, surround, texts_of

MIN_CHARS = 2048
"""A shorter block is taken for a reminder, which must also be read last, unless it is alone and within other text."""


class _Origin(NamedTuple):
    """Where a document first stood, with digests of the text on either side of it."""

    after: str
    head: str
    tail: str


def put_documents_back(history: History, storage: Storage, scope: str) -> list[str]:
    """Returns the texts that moved. If there are any, the history's values and places are out of date."""
    users = [entry for entry in history.asked if entry.role == "user"]
    documents = _documents_in(users[-1]) if users else []
    if not documents or text_of(users[-1].message).strip() == documents[0].text:
        return []
    newest = users[-1]
    earlier = {entry.after: entry for entry in users if entry.after != newest.after}
    others = {value.text for entry in history.entries if entry is not newest for value in entry.values}
    homes: dict[Value, _Origin] = {}
    for document in documents:
        head, tail = _sides(newest, document)
        origin = _Origin(newest.after, digest(head), digest(tail))
        known = storage.get(scope, _key(document, next(reversed(earlier)))) if earlier else None
        if known and _Origin(*known).after in earlier and document.text not in others:
            origin = homes[document] = _Origin(*known)
        storage.put(scope, _key(document, newest.after), list(origin))
    # The last goes first, so that the places of the others hold.
    return [_move(document, newest, earlier[origin.after], origin) for document, origin in reversed(homes.items())]


def _documents_in(entry: Entry) -> list[Value]:
    blocks = [value for value in entry.values if value.kind == "block"]
    if len(blocks) == 1 and all(map(str.strip, _sides(entry, blocks[0]))):
        return blocks
    return [block for block in blocks if len(block.text) >= MIN_CHARS]


def _key(document: Value, after: str) -> str:
    return f"document:{digest([document.text, after])}"


def _sides(entry: Entry, document: Value) -> tuple[str, str]:
    text = texts_of(entry.message)[document.part]
    return text[: document.start], text[document.end :]


def _move(document: Value, newest: Entry, home: Entry, origin: _Origin) -> str:
    head, tail = _sides(newest, document)
    is_alone = len(_documents_in(newest)) == 1
    keeps_head = is_alone and digest(head) == origin.head
    keeps_tail = is_alone and digest(tail) == origin.tail
    texts = texts_of(newest.message)
    if head.strip() and (not tail.strip() or (keeps_tail and not keeps_head)):
        rest = head.rstrip()
        moved = texts[document.part].removeprefix(rest)
        surround(home.message, after=moved)
    else:
        # If both sides are the same, the question is being asked again, and may be on either.
        start = 0 if keeps_head and not keeps_tail else document.start
        end = document.end + len(tail) - len(tail.lstrip())
        moved = texts[document.part][start:end]
        rest = head[:start] + tail.lstrip()
        surround(home.message, before=moved)
    texts[document.part] = rest
    set_texts(newest.message, texts)
    return moved.strip()
