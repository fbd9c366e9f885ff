"""The plugins' database on disk: format 3, and getting rows out of a file that is older or damaged.

Format 2 has no `date` and no `account`. Format 1 also has each row's size where the others have its checksum.
These functions block, and raise OSError or sqlite3.Error.
"""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warmslot import checksums

log = logging.getLogger(__name__)

FILE_NAME = "plugins.v3.sqlite"
FIRST_FILE_NAME = "plugins.v1.sqlite"
SECOND_FILE_NAME = "plugins.v2.sqlite"
DAMAGED_NAME = "plugins.damaged"
_SCRATCH_NAME = "plugins.scratch"

# An fsync on a disk that is busy with snapshots would stall every stream. Checksums find what a power cut lost.
_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA synchronous = OFF;
PRAGMA journal_mode = WAL;
PRAGMA secure_delete = FAST;
PRAGMA cell_size_check = ON;
PRAGMA temp_store = MEMORY;
"""
_SCHEMA = """
CREATE TABLE entries (
    date REAL, account TEXT,
    model TEXT, plugin TEXT, scope TEXT, key TEXT, version INTEGER, used REAL, checksum BLOB, value BLOB,
    UNIQUE (model, plugin, scope, key)
);
CREATE INDEX by_use ON entries (account, scope, used);
"""
INSERT = "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"


def is_damage(error: Exception) -> bool:
    """As opposed to a disk that is full or failing. A changed schema or header shows as SQLITE_ERROR or READONLY."""
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY)
    return isinstance(error, _DamageError | UnicodeError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def connect(path: Path | None) -> sqlite3.Connection:
    if path:
        path.touch(0o600)
    connection = sqlite3.connect(path.absolute().as_uri() if path else ":memory:", check_same_thread=False, uri=True)
    connection.text_factory = bytes  # Damaged text may not be UTF-8.
    with closed_on_failure(connection):
        connection.executescript(_SETTINGS)
    return connection


def in_memory() -> sqlite3.Connection:
    connection = connect(None)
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
    with closed_on_failure(connection):
        for path in (folder / FIRST_FILE_NAME, folder / SECOND_FILE_NAME):
            if path.exists():
                _convert(connection, path)
    return connection


def rebuild(folder: Path, cause: Exception) -> sqlite3.Connection:
    """Set the closed file aside, and fill a new one with the rows that can still be read."""
    aside = _set_aside(folder / FILE_NAME, cause)
    with closed_on_failure(_open_checked(folder / FILE_NAME)) as connection:
        _take_rows(connection, aside)
    return connection


@contextlib.contextmanager
def successor(folder: Path | None) -> Iterator[sqlite3.Connection]:
    """An empty database, for `promote` to put in the file's place. If the block fails, it is removed."""
    if not folder:
        yield in_memory()
        return
    try:
        with closed_on_failure(connect(folder / _SCRATCH_NAME)) as connection:
            connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = FULL; {_SCHEMA}")
            yield connection
    finally:
        _remove(folder / _SCRATCH_NAME)


def promote(folder: Path) -> None:
    """Both files must be closed."""
    _remove(folder / DAMAGED_NAME)
    _wal(folder / FILE_NAME).unlink(missing_ok=True)
    (folder / _SCRATCH_NAME).replace(folder / FILE_NAME)


@contextlib.contextmanager
def attached(connection: sqlite3.Connection, source: Path | bytes) -> Iterator[None]:
    """Show a file that nobody writes to, or a serialized database, under the name `old`."""
    if isinstance(source, Path):
        connection.execute("ATTACH ? AS old", [f"{source.absolute().as_uri()}?immutable=1"])
    else:
        connection.execute("ATTACH ':memory:' AS old")
        connection.deserialize(source, name="old")
    with connection:
        yield
    connection.execute("DETACH old")


@contextlib.contextmanager
def closed_on_failure(connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        yield connection
        on_failure.pop_all()


class _DamageError(sqlite3.DatabaseError):
    pass


def _open_checked(path: Path) -> sqlite3.Connection:
    with closed_on_failure(connect(path)) as connection, contextlib.closing(in_memory()) as model:
        if not _schema_of(connection):
            connection.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
        if _schema_of(connection) != _schema_of(model):
            raise _DamageError("its schema has changed")
        if connection.execute("PRAGMA quick_check(1)").fetchone() != (b"ok",):
            raise _DamageError("its pages are inconsistent")
    return connection


def _schema_of(connection: sqlite3.Connection) -> list[Any]:
    return connection.execute("SELECT name, sql FROM sqlite_master ORDER BY name").fetchall()


def _convert(connection: sqlite3.Connection, older: Path) -> None:
    # SQLite reports a read that failed once as damage, so it gets a second try.
    if _take_rows(connection, older) and (damage := _take_rows(connection, older)):
        _set_aside(older, damage)
    _remove(older)


def _take_rows(connection: sqlite3.Connection, source: Path) -> Exception | None:
    """The rows are on the disk when this returns. Returns the damage that ended the reading early, if any."""
    damage = None
    date = max(path.stat().st_mtime for path in (source, _wal(source)) if path.exists())
    connection.execute("PRAGMA synchronous = FULL")
    with connection:
        try:
            with contextlib.closing(connect(source)) as old:
                for row in old.execute("SELECT * FROM entries"):
                    if whole := _whole(row, date, has_checksum=source.name != FIRST_FILE_NAME):
                        connection.execute(INSERT, whole)
        except (sqlite3.Error, UnicodeError) as error:
            if not (is_damage(error) or isinstance(error, sqlite3.DataError)):
                raise
            damage = error
    connection.executescript("PRAGMA wal_checkpoint(TRUNCATE); PRAGMA synchronous = OFF;")
    return damage


def _whole(row: tuple[Any, ...], date: float, *, has_checksum: bool) -> tuple[Any, ...] | None:
    """A row of any format, in the present one. Its file's `date` and its scope stand in for what it lacks."""
    account = None
    match row[:-8]:
        case [float(own_date), bytes(text)]:
            date = own_date
            account = text.decode(errors="replace")
    match row[-8:]:
        case [bytes(), bytes(), bytes(), bytes(), int(version), int() | float() as used, stored, bytes(value)]:
            model, plugin, scope, key = (text.decode(errors="replace") for text in row[-8:-4])
            right = checksums.of_row((model, plugin, scope, key, version), value)
            if stored == right or not has_checksum:
                return date, account or scope, model, plugin, scope, key, version, used, right, value
    return None


def _set_aside(path: Path, cause: Exception) -> Path:
    aside = path.with_name(DAMAGED_NAME)
    _remove(aside)
    path.rename(aside)
    with contextlib.suppress(FileNotFoundError):
        _wal(path).rename(_wal(aside))
    log.warning("%s is damaged (%s), and is set aside as %s. What can be read of it is kept.", path, cause, aside.name)
    return aside


def _wal(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
