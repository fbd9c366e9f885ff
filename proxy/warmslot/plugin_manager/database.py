"""The SQLite file behind every plugin's `Storage`."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import orjson

from warmslot.plugin import Plugin

log = logging.getLogger(__name__)

FILE_NAME = "plugins.v1.sqlite"
# A read marks a value as used only this often, so that a long conversation is not rewritten on each turn.
TOUCH_SECONDS = 600
ROW_OVERHEAD = 200

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
CREATE TABLE IF NOT EXISTS entries (
    model TEXT, plugin TEXT, scope TEXT, key TEXT, version INTEGER, used REAL, size INTEGER, value BLOB,
    UNIQUE (model, plugin, scope, key)
);
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""
_OWNED = "model = ? AND plugin = ? AND scope = ?"
_READ = f"SELECT key, version, value, used, rowid FROM entries WHERE {_OWNED} AND key IN ({{}})"
_KEYS_A_READ = 500


class Database:
    """Holds at most `limit` bytes. It is a cache, so a failing disk loses values and fails no request.

    The caller holds the state folder's lock, so the file is locked once, and not for each statement.
    """

    def __init__(self, folder: Path | None, limit: int) -> None:
        self._limit = limit
        self._warned = False
        try:
            self._open(folder)
        except (sqlite3.Error, OSError) as error:
            log.warning("Can't read %s in %s (%s). Plugins will remember in memory.", FILE_NAME, folder, error)
            self._open(None)

    def _open(self, folder: Path | None) -> None:
        if folder:
            (folder / FILE_NAME).touch(0o600)
        self._connection = sqlite3.connect(folder / FILE_NAME if folder else ":memory:", check_same_thread=False)
        self._connection.executescript(_SCHEMA)
        self.size = self._measure()

    def close(self) -> None:
        self._connection.close()

    def read(self, owner: tuple[str, str, str], keys: Sequence[str]) -> list[tuple[str, int, bytes]]:
        rows: list[Any] = []
        try:
            for start in range(0, len(keys), _KEYS_A_READ):
                some = keys[start : start + _KEYS_A_READ]
                rows += self._connection.execute(_READ.format(",".join("?" * len(some))), (*owner, *some))
        except sqlite3.Error as error:
            self._warn(error)
            return []
        now = time.time()
        if stale := [(now, row[4]) for row in rows if row[3] < now - TOUCH_SECONDS]:
            with self._transaction() as connection:
                connection.executemany("UPDATE entries SET used = ? WHERE rowid = ?", stale)
        return list(map(itemgetter(0, 1, 2), rows))

    def write(self, owner: tuple[str, str, str], key: str, version: int, value: bytes | None) -> None:
        with self._transaction() as connection:
            self._delete(f"{_OWNED} AND key = ?", *owner, key)
            if value is not None and (size := len(value) + len(key) + ROW_OVERHEAD) <= self._limit:
                row = (*owner, key, version, time.time(), size, value)
                connection.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
                self.size += size
            while self.size > self._limit:
                self._delete("rowid = (SELECT rowid FROM entries ORDER BY used LIMIT 1)")

    def clear(self, model: str | None = None) -> None:
        with self._transaction() as connection:
            self._delete("? IS NULL OR model = ?", model, model)
            connection.commit()
            connection.execute("VACUUM")

    def _delete(self, where: str, *values: object) -> None:
        sizes = self._connection.execute(f"SELECT total(size) FROM entries WHERE {where}", values).fetchone()
        if sizes[0]:
            self._connection.execute(f"DELETE FROM entries WHERE {where}", values)
            self.size -= int(sizes[0])

    def _measure(self) -> int:
        return int(self._connection.execute("SELECT total(size) FROM entries").fetchone()[0])

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        size = self.size
        try:
            with self._connection:
                yield self._connection
        except sqlite3.Error as error:
            self.size = size
            self._warn(error)

    def _warn(self, error: sqlite3.Error) -> None:
        if not self._warned:
            log.warning("Plugin storage is failing (%s). Earlier replies may go unrecognised.", error)
        self._warned = True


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
