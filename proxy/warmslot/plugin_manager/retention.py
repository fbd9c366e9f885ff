"""Keeping nothing of a refused request, and erasing what plugins stored for a conversation that is deleted."""

import contextlib
from collections.abc import Iterator

import orjson

from warmslot.plugin import Request
from warmslot.plugin_manager.database import Database
from warmslot.plugin_manager.journal import Journal, Place

VERSION = 1
_LISTS = ":places"
"""Under this name, each stored conversation has a list of the values that plugins used for it."""


@contextlib.contextmanager
def journaled(database: Database, request: Request) -> Iterator[Journal]:
    """What plugins store or find in the block is listed, if the request belongs to a stored conversation."""
    journal = Journal(request.scope)
    try:
        with journal.opened():
            yield journal
        if _opens_conversation(request) and _read_list(database, request.scope, request.stored_conversation) is None:
            _write_list(database, request.scope, request.stored_conversation, set())
    finally:
        # A list that was evicted is not begun again, as it would then pass for whole.
        known = _read_list(database, request.scope, request.stored_conversation)
        if known is not None and not journal.places <= known:
            _write_list(database, request.scope, request.stored_conversation, known | journal.places)


async def erase_conversation(database: Database, scope: str, conversation: str, also: Place) -> None:
    """With no list of what plugins stored for the conversation, all that they stored in its scope goes."""
    known = _read_list(database, scope, conversation)
    places = {also, Place("", _LISTS, conversation), *(known or ())}
    await database.erase(scope, places, with_plugins=known is None)
    _write_list(database, scope, conversation, set())


def _opens_conversation(request: Request) -> bool:
    """The requests that hooks make for the first one count too: they have its id and more, and may end before it."""
    return bool(request.stored_conversation) and request.id.startswith(request.stored_conversation)


def _read_list(database: Database, scope: str, conversation: str) -> set[Place] | None:
    if conversation:
        for _, version, data in database.read(("", _LISTS, scope), [conversation]):
            if version == VERSION:
                return {Place(*place) for place in orjson.loads(data)}
    return None


def _write_list(database: Database, scope: str, conversation: str, places: set[Place]) -> None:
    database.write(("", _LISTS, scope), conversation, VERSION, orjson.dumps(list(map(tuple, places))))
