"""The SQLite file behind every plugin's `Storage`."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import orjson

from warmslot.erasure import Erasure
from warmslot.plugin import Plugin
from warmslot.plugin_manager import database_file
from warmslot.plugin_manager.database_file import FILE_NAME, is_damage
from warmslot.plugin_manager.database_table import Owner, Table, Value
from warmslot.plugin_manager.journal import Journal, Place, journal_of
from warmslot.shares import account

log = logging.getLogger(__name__)

T = TypeVar("T")

REBUILD_WAIT_SECONDS = 0.05
DATE_SECONDS = 3600
DATE_SHARE = 1 / 32
"""A read renews a value's date only after that long, or that share of `cache.max_age`, as it rewrites the row."""

RESPONSES = ":responses"
"""Stands in a plugin's place for stored responses, which are filed under no model."""

_MODEL = f"""CASE WHEN plugin = '{RESPONSES}' AND json_valid(CAST(value AS TEXT))
    THEN ifnull(json_extract(CAST(value AS TEXT), '$.response.model'), '') ELSE model END"""
_LISTED = """(model, plugin, key) IN (
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]') FROM json_each(?)
)"""
_IS_NUMBER = "CAST(substr(value, 1, 1) AS TEXT) GLOB '[0-9-]'"
# Damage may have left a value of any type in any column.
_GOES = f"""goes(plugin = '{RESPONSES}', CAST(ifnull(scope, '') AS BLOB), CAST(ifnull(account, '') AS BLOB),
    CAST(ifnull(date, 0) AS REAL))"""
_MOVE = """INSERT OR REPLACE INTO entries
    SELECT date, account, model, plugin, scope, key, version, used + ?, checksum, value FROM old.entries"""


class Database:
    """Holds `limit` bytes. It is a cache, so a failing disk loses values and fails no request.

    Opening blocks. Any thread may read and write.
    """

    def __init__(self, folder: Path | None, limit: int, max_age: float | None = None) -> None:
        self._limit = limit
        self._date_lag = min(DATE_SECONDS, DATE_SHARE * (max_age or math.inf))
        self._lock = threading.RLock()
        self._worker = concurrent.futures.ThreadPoolExecutor(1)
        self._rebuilding: concurrent.futures.Future[None] | None = None
        self._is_copying = False
        self._held: dict[tuple[Owner, str], tuple[Value, Journal | None]] = {}
        """Values that can be read, but wait to be written: for their request to be accepted, or for a copy to end."""
        self._warned: set[str] = set()
        self.folder = folder
        """None if the values are in memory."""
        self._open(database_file.open_file)

    @property
    def size(self) -> int:
        return self._table.size

    def close(self) -> None:
        self._worker.shutdown()
        self._table.connection.close()

    def read(self, owner: Owner, keys: Sequence[str]) -> list[tuple[str, int, bytes]]:
        model, plugin, scope = owner
        with self._lock:
            held = {key: self._held[owner, key][0] for key in keys if (owner, key) in self._held}
            others = [key for key in keys if key not in held]
            found, stale = self._attempt(lambda: self._table.read(owner, others, self._date_lag)) or ([], [])
            if stale and not self._is_copying:
                self._attempt(lambda: self._table.touch(stale))
        if self._table.has_met_damage:
            self._warn(f"A value in {FILE_NAME} is damaged, and is not used")
        found += [(key, value.version, value.data) for key, value in held.items() if value.data is not None]
        if journal := journal_of(scope):
            journal.places.update(Place(model, plugin, key) for key, _, _ in found)
        return found

    def write(self, owner: Owner, key: str, version: int, data: bytes | None) -> bool:
        """None removes the key. Returns whether it was done; if the disk refused, the earlier value stays."""
        model, plugin, scope = owner
        value = Value(version, data, account.get() or scope)
        if journal := journal_of(scope):
            journal.places.add(Place(model, plugin, key))
        return self._put(owner, key, value, journal if journal and journal.is_holding else None)

    def release(self, journal: Journal, *, keep: bool) -> None:
        """Write or drop what was held back for a request."""
        journal.is_holding = False
        for place in self._held_for(journal):
            self._release(place, journal, keep=keep)

    async def erase(self, scope: str, places: Collection[Place], *, with_plugins: bool = False) -> None:
        """Leave no trace of these values in the folder. `with_plugins` adds all that plugins store in the scope.

        A plain number stays: it holds no text, and may count what the scope has spent.
        Raises OSError or sqlite3.Error, and then nothing is erased.
        """
        # Warmslot's own values are under names that start with a colon, as no plugin's can.
        condition = f"scope = ? AND ({_LISTED} OR ? AND plugin NOT LIKE ':%') AND NOT {_IS_NUMBER}"
        listed = orjson.dumps(list(map(tuple, places))).decode()
        await asyncio.wrap_future(self._worker.submit(self._copy_without, condition, [scope, listed, with_plugins]))

    async def forget(self, erasure: Erasure) -> Counter[str]:
        """As `erase`, for all that the erasure covers. Returns how many `responses` and other `values` went.

        A stored response is no cache, so one that may be another's stays. `ownerless_responses` counts those, and
        `ownerless_values` the values that went though they may be another's.
        """
        tally: Counter[str] = Counter()

        def goes(is_response: int, stored_scope: bytes, stored_account: bytes, date: float) -> bool:
            scope = stored_scope.decode(errors="replace")
            holder = stored_account.decode(errors="replace")
            if not erasure.covers(scope, holder, date):
                return False
            kind = "responses" if is_response else "values"
            if erasure.scopes and not erasure.owns(scope, holder):
                tally[f"ownerless_{kind}"] += 1
                if is_response:
                    return False
            tally[kind] += 1
            return True

        if erasure.scopes or self._table.earliest < erasure.before:
            await asyncio.wrap_future(self._worker.submit(self._copy_without, _GOES, [], goes))
        return tally

    def clear(self, model: str | None = None) -> None:
        """As `erase`, but it blocks. What plugins store for the whole server may be of any model, so it always goes."""
        self._copy_without(f"?1 IS NULL OR ({_MODEL}) IN (?1, '')", [model])

    async def move_to(self, folder: Path) -> None:
        """Add the values in memory to those of the folder, and keep all there from now on."""
        await asyncio.wrap_future(self._worker.submit(self._move_to, folder))

    def _open(self, open_file: Callable[[Path], sqlite3.Connection]) -> None:
        try:
            self._table = Table(open_file(self.folder) if self.folder else database_file.in_memory(), self._limit)
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self._warn_unusable(self.folder, error)
            self.folder = None
            self._table = Table(database_file.in_memory(), self._limit)
        with contextlib.suppress(sqlite3.Error), self._table.transaction():
            self._table.evict(math.inf)  # The limit may have been lowered.

    def _put(self, owner: Owner, key: str, value: Value, holder: Journal | None) -> bool:
        with self._lock:
            if holder or self._is_copying:
                self._held[owner, key] = value, holder
                return True
            self._held.pop((owner, key), None)
            return bool(self._attempt(lambda: self._table.write(owner, key, value)))

    def _held_for(self, journal: Journal | None) -> list[tuple[Owner, str]]:
        with self._lock:
            return [place for place, (_, holder) in self._held.items() if holder is journal]

    def _release(self, place: tuple[Owner, str], journal: Journal | None, *, keep: bool = True) -> None:
        with self._lock:
            if place not in self._held or self._held[place][1] is not journal:
                return  # It has been written anew since.
            value, _ = self._held.pop(place)
            if keep:
                self._put(*place, value, None)

    @contextlib.contextmanager
    def _copying(self) -> Iterator[Path | bytes]:
        """The values, to be copied without the lock. Reads go on meanwhile, and writes are held."""
        try:
            with self._lock:
                self._is_copying = True
                self._table.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                source = self.folder / FILE_NAME if self.folder else self._table.connection.serialize()
            yield source
        finally:
            with self._lock:
                self._is_copying = False
            for place in self._held_for(None):
                self._release(place, None)
                time.sleep(0)  # There may be thousands, and the event loop must get the lock in between.

    def _copy_without(
        self, condition: str, parameters: Sequence[object], goes: Callable[..., bool] | None = None
    ) -> None:
        """Deleting rows would not do: SQLite leaves copies of them in the pages that it has rearranged."""
        with self._copying() as source, database_file.successor(self.folder) as copy:
            if goes:
                copy.create_function("goes", 4, goes)
            with database_file.attached(copy, source):
                copy.execute(f"INSERT INTO entries SELECT * FROM old.entries WHERE NOT ({condition})", parameters)
            table = Table(copy, self._limit)
            # Freeing a large file's blocks takes long. While it is open, that waits until the lock is released.
            with source.open("rb") if isinstance(source, Path) else contextlib.nullcontext(), self._lock:
                self._table.connection.close()
                if self.folder:
                    try:
                        copy.close()
                        database_file.promote(self.folder)
                    finally:
                        table.connection = self._table.connection = database_file.connect(self.folder / FILE_NAME)
                self._table = table

    def _move_to(self, folder: Path) -> None:
        try:
            with database_file.closed_on_failure(database_file.open_file(folder)) as file, self._copying() as source:
                clock = Table(file, self._limit).clock
                with database_file.attached(file, source):
                    file.execute(_MOVE, [clock])
                table = Table(file, self._limit)
                with table.transaction():
                    table.evict(math.inf)
                with self._lock:
                    self._table.connection.close()
                    self._table = table
                    self.folder = folder
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self._warn_unusable(folder, error)

    def _attempt(self, work: Callable[[], T]) -> T | None:
        """One transaction, under the lock. None if it failed, or while the file is being rebuilt."""
        if self._rebuilding and not self._rebuilding.done():
            return None
        try:
            with self._table.transaction():
                return work()
        except sqlite3.Error as error:
            if self.folder and is_damage(error):
                self._rebuilding = self._worker.submit(self._rebuild, error)
                concurrent.futures.wait([self._rebuilding], REBUILD_WAIT_SECONDS)
            else:
                self._warn(f"Plugin storage is failing ({error})")
            return None

    def _rebuild(self, cause: Exception) -> None:
        self._table.connection.close()
        self._open(lambda folder: database_file.rebuild(folder, cause))

    @staticmethod
    def _warn_unusable(folder: Path | None, error: Exception) -> None:
        log.warning("Can't use %s in %s (%s). Plugins will remember in memory.", FILE_NAME, folder, error)

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s. Earlier replies may go unrecognised.", problem)


@dataclass(frozen=True)
class PluginStorage:
    """The `Storage` of one plugin for one model."""

    database: Database
    model: str
    plugin: str
    plugin_class: type[Plugin]

    def get(self, scope: str, key: str) -> Any:
        return self.get_many(scope, [key]).get(key)

    def get_many(self, scope: str, keys: Sequence[str]) -> dict[str, Any]:
        rows = self.database.read((self.model, self.plugin, scope), keys) if keys else ()
        return {key: value for key, version, data in rows if (value := self._decode(version, data)) is not None}

    def put(self, scope: str, key: str, value: Any) -> None:
        encoded = None if value is None else orjson.dumps(value)
        self.database.write((self.model, self.plugin, scope), key, self.plugin_class.storage_version, encoded)

    def _decode(self, version: int, encoded: bytes) -> Any:
        current = self.plugin_class.storage_version
        try:
            value = orjson.loads(encoded)
        except orjson.JSONDecodeError:
            return None
        if version == current:
            return value
        return self.plugin_class.migrate(version, value) if version < current else None
