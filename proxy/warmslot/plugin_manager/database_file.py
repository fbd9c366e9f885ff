"""The plugins' database on disk: format 2, and getting rows out of a file that is older or damaged.

Format 1 has each row's size where format 2 has its checksum. These functions block, and raise OSError or sqlite3.Error.
"""

import contextlib
import logging
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

log = logging.getLogger(__name__)

FILE_NAME = "plugins.v2.sqlite"
FIRST_FILE_NAME = "plugins.v1.sqlite"
DAMAGED_NAME = "plugins.damaged"
_SCRATCH_NAME = "plugins.scratch"

# An fsync on a disk that is busy with snapshots would stall every stream. Checksums find what a power cut lost.
_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA synchronous = OFF;
PRAGMA journal_mode = WAL;
PRAGMA secure_delete = FAST;
PRAGMA cell_size_check = ON;
"""
_SCHEMA = """
CREATE TABLE entries (
    model TEXT, plugin TEXT, scope TEXT, key TEXT, version INTEGER, used REAL, checksum BLOB, value BLOB,
    UNIQUE (model, plugin, scope, key)
);
CREATE INDEX by_use ON entries (used);
"""
INSERT = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
_PAGE_BYTES = 4096
_MAX_ROWID = 2**62


def checksum(model: str, plugin: str, scope: str, key: str, version: int, value: bytes) -> bytes:
    """It covers whose value it is, so that no damage can give it to another."""
    digest = xxhash.xxh3_64(ascii((model, plugin, scope, key, version)).encode())
    digest.update(value)
    return digest.digest()


def is_damage(error: Exception) -> bool:
    """As opposed to a disk that is full or failing. A changed schema or header shows as SQLITE_ERROR or READONLY."""
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY)
    return isinstance(error, _DamageError | UnicodeError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def in_memory() -> sqlite3.Connection:
    connection = _connect(":memory:")
    connection.executescript(_SCHEMA)
    return connection


def open_file(folder: Path) -> sqlite3.Connection:
    """The caller holds the state folder's lock, so the file is locked once, and not for each statement."""
    _remove(folder / _SCRATCH_NAME)
    try:
        connection = _open_checked(folder / FILE_NAME)
    except (sqlite3.Error, UnicodeError) as error:
        if not is_damage(error):
            raise
        connection = rebuild(folder, error)
    if (first := folder / FIRST_FILE_NAME).exists():
        with _closed_on_failure(connection):
            _take_over(connection, first, has_checksums=False)
            _remove(first)
    return connection


def rebuild(folder: Path, cause: Exception) -> sqlite3.Connection:
    """Set the closed file aside, and fill a new one with the rows that are whole."""
    path, aside = folder / FILE_NAME, folder / DAMAGED_NAME
    _remove(aside)
    path.rename(aside)
    with contextlib.suppress(FileNotFoundError):
        _wal(path).rename(_wal(aside))
    with _closed_on_failure(_open_checked(path)) as connection:
        count = _take_over(connection, aside, has_checksums=True)
    log.warning("%s was damaged (%s). It is rebuilt with %d values, and kept as %s.", path, cause, count, aside.name)
    return connection


def remove_damaged(folder: Path) -> None:
    _remove(folder / DAMAGED_NAME)


class _DamageError(sqlite3.DatabaseError):
    pass


def _connect(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    connection.text_factory = bytes  # Damaged text may not be UTF-8.
    with _closed_on_failure(connection):
        connection.executescript(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = NONE; {_SETTINGS}")
    return connection


def _open_checked(path: Path) -> sqlite3.Connection:
    path.touch(0o600)
    with _closed_on_failure(_connect(path)) as connection, contextlib.closing(in_memory()) as model:
        if not _schema_of(connection):
            connection.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        if _schema_of(connection) != _schema_of(model):
            raise _DamageError("its schema has changed")
        if connection.execute("PRAGMA quick_check(1)").fetchone() != (b"ok",):
            raise _DamageError("its pages are inconsistent")
    return connection


def _schema_of(connection: sqlite3.Connection) -> list[Any]:
    return connection.execute("SELECT * FROM sqlite_master ORDER BY name").fetchall()


def _take_over(connection: sqlite3.Connection, source: Path, *, has_checksums: bool) -> int:
    """The rows are on the disk when this returns. Format 1's times of use only order them, and so can stay."""
    connection.execute("PRAGMA synchronous = FULL")
    with _readable_copy(source) as copy, connection:
        count = connection.executemany(
            INSERT, filter(None, (_whole(row, has_checksums) for row in _rows(copy)))
        ).rowcount
    connection.executescript("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA synchronous = OFF;")
    return count


def _whole(row: list[Any], has_checksums: bool) -> tuple[Any, ...] | None:
    match row:
        case [bytes(), bytes(), bytes(), bytes(), int(version), used, stored, bytes(value)]:
            with contextlib.suppress(UnicodeError):
                model, plugin, scope, key = (text.decode() for text in row[:4])
                right = checksum(model, plugin, scope, key, version, value)
                if stored == right or not has_checksums:
                    return (
                        model,
                        plugin,
                        scope,
                        key,
                        version,
                        used if isinstance(used, int | float) else 0,
                        right,
                        value,
                    )
    return None


@contextlib.contextmanager
def _readable_copy(source: Path) -> Iterator[sqlite3.Connection]:
    """The first page holds only the header and the schema, so a new database's can stand in for a damaged one."""
    scratch = source.with_name(_SCRATCH_NAME)
    with contextlib.closing(in_memory()) as empty:
        model = empty.serialize()
    first_page = bytearray(model[:_PAGE_BYTES])
    first_page[18:20] = 2, 2  # It has a write-ahead log.
    first_page[28:32] = bytes(4)  # With no count of pages, SQLite goes by the file's size.
    try:
        scratch.touch(0o600)
        shutil.copyfile(source, scratch)
        with scratch.open("r+b") as file:
            file.write(first_page)
            file.truncate(max(source.stat().st_size, len(model)))  # The schema's pages must exist.
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(_wal(source), _wal(scratch))
            shutil.copymode(scratch, _wal(scratch))
        with contextlib.closing(sqlite3.connect(scratch)) as copy:
            copy.text_factory = bytes
            copy.execute("PRAGMA locking_mode = EXCLUSIVE")
            copy.execute("SELECT * FROM entries LIMIT 0")  # A failure to read that page must not pass for damage.
            yield copy
    finally:
        _remove(scratch)


def _rows(connection: sqlite3.Connection) -> Iterator[list[Any]]:
    """Tries a failed read again, then steps over it by longer and longer strides. `start` only grows, so this ends."""
    start, stride = 0, 0
    while start < _MAX_ROWID:
        try:
            for rowid, *row in connection.execute("SELECT rowid, * FROM entries WHERE rowid >= ?", (start,)):
                if rowid >= start:
                    start, stride = rowid + 1, 0
                yield row
            return
        except (sqlite3.Error, UnicodeError) as error:
            if not (is_damage(error) or isinstance(error, sqlite3.DataError)):
                raise
        start, stride = start + stride, max(2 * stride, 1)


@contextlib.contextmanager
def _closed_on_failure(connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        yield connection
        on_failure.pop_all()


def _wal(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
