"""The SQLite file behind every plugin's `Storage`."""

import contextlib
import logging
import math
import sqlite3
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import orjson

from warmslot.plugin import Plugin
from warmslot.plugin_manager import database_file
from warmslot.plugin_manager.database_file import FILE_NAME, INSERT, checksum, is_damage

log = logging.getLogger(__name__)

T = TypeVar("T")
Owner: TypeAlias = tuple[str, str, str]
"""A model, a plugin and a scope."""

ROW_OVERHEAD = 200
TOUCH_SHARE = 1 / 16
"""A read marks a value as used only once this much of the limit has been written since, as that rewrites its row."""
MAX_ROWS = 1000
"""How many rows one call marks or evicts, since streams wait meanwhile. Later calls do the rest."""
MAX_EXCESS = 1 / 4
"""How far over its limit that may leave the database."""
REBUILD_WAIT_SECONDS = 0.05

_OWNED = "model = ? AND plugin = ? AND scope = ?"
_SIZE = f"ifnull(length(value) + length(key), 0) + {ROW_OVERHEAD}"
_READ = f"SELECT key, version, value, checksum, used < ?, rowid FROM entries WHERE {_OWNED} AND key IN ({{}})"
_KEYS_A_READ = 500


class Database:
    """Holds `limit` bytes. It is a cache, so a failing disk loses values and fails no request.

    Age is counted in bytes written, and not by a clock. Opening blocks. Any thread may call the rest.
    """

    def __init__(self, folder: Path | None, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._rebuilding: threading.Thread | None = None
        self._warned: set[str] = set()
        self.folder = folder
        """None if the values are in memory."""
        self._open(database_file.open_file)

    def close(self) -> None:
        if self._rebuilding:
            self._rebuilding.join()
        self._connection.close()

    def read(self, owner: Owner, keys: Sequence[str]) -> list[tuple[str, int, bytes]]:
        found, stale = self._attempt(lambda: self._read(owner, keys)) or ([], [])
        if stale:
            update = "UPDATE entries SET used = ? WHERE rowid = ?"
            self._attempt(lambda: self._connection.executemany(update, stale[:MAX_ROWS]))
        return found

    def write(self, owner: Owner, key: str, version: int, value: bytes | None) -> bool:
        """None removes the key. Returns whether it was done; if the disk refused, the earlier value stays."""
        return bool(self._attempt(lambda: self._write(owner, key, version, value)))

    def clear(self, model: str | None = None) -> None:
        """Leaves no trace of the values in the folder. Raises OSError or sqlite3.Error."""
        with self._connection:
            self._connection.execute("DELETE FROM entries WHERE ? IS NULL OR model = ?", (model, model))
        self._connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
        self._measure()
        if self.folder:
            database_file.remove_damaged(self.folder)

    def _open(self, open_file: Callable[[Path], sqlite3.Connection]) -> None:
        try:
            self._connection = open_file(self.folder) if self.folder else database_file.in_memory()
            self._measure()
        except (sqlite3.Error, OSError, UnicodeError) as error:
            log.warning("Can't use %s in %s (%s). Plugins will remember in memory.", FILE_NAME, self.folder, error)
            self.folder, self._connection = None, database_file.in_memory()
            self._measure()
        with contextlib.suppress(sqlite3.Error), self._connection:
            self._evict(math.inf)  # The limit may have been lowered.

    def _measure(self) -> None:
        totals = f"SELECT total({_SIZE}), max(CASE WHEN used BETWEEN 0 AND 1e15 THEN used END) FROM entries"
        size, newest = self._connection.execute(totals).fetchone()
        self.size, self._clock = int(size), int(newest or 0) + 1

    def _read(self, owner: Owner, keys: Sequence[str]) -> tuple[list[tuple[str, int, bytes]], list[tuple[int, int]]]:
        found, stale, long_ago = [], [], self._clock - TOUCH_SHARE * self._limit
        for start in range(0, len(keys), _KEYS_A_READ):
            some = keys[start : start + _KEYS_A_READ]
            rows = self._connection.execute(_READ.format(",".join("?" * len(some))), (long_ago, *owner, *some))
            for name, version, value, stored, is_stale, rowid in rows:
                key = name.decode(errors="replace") if isinstance(name, bytes) else ""
                if not isinstance(value, bytes) or stored != checksum(*owner, key, version, value):
                    self._warn(f"A value in {FILE_NAME} is damaged, and is not used")
                    continue
                found.append((key, version, value))
                if is_stale:
                    stale.append((self._clock, rowid))
        return found, stale

    def _write(self, owner: Owner, key: str, version: int, value: bytes | None) -> bool:
        query = f"SELECT rowid, {_SIZE} FROM entries WHERE {_OWNED} AND key = ?"
        self._delete(self._connection.execute(query, (*owner, key)).fetchall())
        if value is None or (size := len(value) + len(key) + ROW_OVERHEAD) > self._limit:
            return value is None
        self.size += size
        self._evict()
        self._clock += size
        row = (*owner, key, version, self._clock, checksum(*owner, key, version, value), value)
        self._connection.execute(INSERT, row)
        return True

    def _evict(self, most: float = MAX_ROWS) -> None:
        """One pass, so that it ends even if damage has made the sizes wrong."""
        oldest, excess = [], self.size - self._limit
        if excess > 0:
            with contextlib.closing(self._connection.cursor()) as rows:
                for rowid, size in rows.execute(f"SELECT rowid, {_SIZE} FROM entries ORDER BY used"):
                    oldest.append((rowid, size))
                    excess -= size
                    if excess <= (0 if len(oldest) < most else MAX_EXCESS * self._limit):
                        break
            self._delete(oldest)

    def _delete(self, rows: list[tuple[int, int]]) -> None:
        self._connection.executemany("DELETE FROM entries WHERE rowid = ?", [row[:1] for row in rows])
        self.size -= sum(size for _, size in rows)

    def _attempt(self, work: Callable[[], T]) -> T | None:
        """One transaction. None if it failed, or while the file is being rebuilt."""
        with self._lock:
            if self._rebuilding and self._rebuilding.is_alive():
                return None
            size = self.size
            try:
                with self._connection:
                    return work()
            except sqlite3.Error as error:
                self.size = size
                if self.folder and is_damage(error):
                    self._rebuilding = threading.Thread(target=self._rebuild, args=[error])
                    self._rebuilding.start()
                    self._rebuilding.join(REBUILD_WAIT_SECONDS)
                else:
                    self._warn(f"Plugin storage is failing ({error})")
                return None

    def _rebuild(self, cause: Exception) -> None:
        self._connection.close()
        self._open(lambda folder: database_file.rebuild(folder, cause))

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
