"""The totals on disk: format 2, a SQLite file with a row for each day, name and model.

Unlike the rest of the state folder they are no cache, as nothing could bring them back. So a save waits for the disk.
Format 1 was a folder with two files for each day, whose lines each held a checksum, a space and a row as JSON.
"""

import asyncio
import contextlib
import logging
import shutil
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

import orjson

from warmslot import checksums
from warmslot.plugin_manager.database_file import is_damage
from warmslot.provision.files import staged
from warmslot.tasks import give_way
from warmslot.usage.totals import Row, Usage, key_name_of

log = logging.getLogger(__name__)

FILE_NAME = "usage.v2.sqlite"
DAMAGED_NAME = "usage.damaged"
SAVE_SECONDS = 2.0

_SCHEMA = """CREATE TABLE IF NOT EXISTS totals (
    day TEXT, name TEXT, model TEXT,
    requests INTEGER, reused_tokens INTEGER, evaluated_tokens INTEGER, generated_tokens INTEGER,
    checksum BLOB, PRIMARY KEY (day, name, model)
) WITHOUT ROWID"""
_INSERT = "INSERT OR REPLACE INTO totals VALUES (?, ?, ?, ?, ?, ?, ?, ?)"


class UsageStore:
    """A save updates rows in place. To convert, to mend damage or to forget a name, it writes the file anew."""

    def __init__(self, state: Path) -> None:
        self._file = state / FILE_NAME
        self._damaged_file = state / DAMAGED_NAME
        self._format_1 = state / "usage" / "v1"
        self._is_damaged = False
        self._is_failing = False
        self._saving = asyncio.Lock()

    def exists(self) -> bool:
        return self._file.exists() or self._format_1.is_dir()

    def read(self) -> Usage:
        """Blocks. It changes no total, so it needs no lock."""
        try:
            return Usage(self._stored_rows())
        except OSError as error:
            log.warning("Can't read the saved usage: %s", error)
            return Usage()

    async def save(self, usage: Usage) -> None:
        """A failing disk fails no request. What could not be written is tried again."""
        async with self._saving:
            await self._save(usage)

    async def _save(self, usage: Usage) -> None:
        days = usage.unsaved
        forgotten = usage.forgotten
        usage.unsaved = set()
        usage.forgotten = set()
        rows: list[Row] = []
        for day in days:
            rows += usage.rows([day])
            await give_way()
        try:
            await asyncio.to_thread(self._write, rows, forgotten)
        except (OSError, sqlite3.Error, UnicodeError) as error:
            if not self._is_failing:
                log.warning("Can't save usage in %s: %s. It is still counted in memory.", self._file, error)
            self._is_failing = True
            usage.unsaved |= days
            usage.forgotten |= forgotten
            if is_damage(error):
                self._is_damaged = True
                usage.unsaved |= usage.days.keys()  # Memory still has what the file has lost.
        else:
            self._is_failing = False

    def _write(self, rows: list[Row], forgotten: set[str]) -> None:
        if forgotten or self._is_damaged or self._format_1.is_dir():
            self._rewrite(rows, forgotten)
        elif rows:
            _insert(self._file, rows)

    def _rewrite(self, rows: list[Row], forgotten: set[str]) -> None:
        """Deleting a name's rows would not do: SQLite leaves copies of them in the pages that it has rearranged."""
        kept = [row for row in self._stored_rows() if not {row.name, key_name_of(row.name)} & forgotten]
        with staged(self._file) as scratch:
            scratch.unlink(missing_ok=True)
            _insert(scratch, kept + rows)
            if self._is_damaged and self._file.exists():
                shutil.copy(self._file, self._damaged_file)
            Path(f"{self._file}-journal").unlink(missing_ok=True)
        self._is_damaged = False
        if self._format_1.is_dir():
            shutil.rmtree(self._format_1)
            with contextlib.suppress(OSError):
                self._format_1.parent.rmdir()
        if forgotten:
            self._damaged_file.unlink(missing_ok=True)

    def _stored_rows(self) -> list[Row]:
        """Counts only grow, so where a row is there twice, the later one comes last."""
        rows = [*_format_1_rows(self._format_1), *self._intact_rows()]
        return sorted(rows, key=lambda row: row.requests)

    def _intact_rows(self) -> Iterator[Row]:
        if not self._file.exists():
            return
        try:
            with contextlib.closing(sqlite3.connect(self._file)) as connection:
                connection.text_factory = lambda text: text.decode(errors="replace")
                for *columns, checksum in connection.execute("SELECT * FROM totals"):
                    if checksum == checksums.of_row(tuple(columns)):
                        yield Row(*columns)
                    else:
                        self._report_damage("a row fails its checksum")
                if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                    self._report_damage("its pages are inconsistent")
        except (sqlite3.Error, UnicodeError) as error:
            self._report_damage(str(error))

    def _report_damage(self, cause: str) -> None:
        if not self._is_damaged:
            log.warning("%s is damaged (%s). The totals that are intact are used.", self._file, cause)
        self._is_damaged = True


@contextlib.asynccontextmanager
async def kept_usage(state: Path, usage: Usage, known: Usage) -> AsyncIterator[None]:
    """Add the folder's totals to `usage`, which has `known` of them already. Save it as it changes, and at the end."""
    store = UsageStore(state)
    is_ending = asyncio.Event()
    usage.catch_up(known, await asyncio.to_thread(store.read))
    usage.saver = store.save

    async def keep_saving() -> None:
        while not is_ending.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_ending.wait(), SAVE_SECONDS)
            if usage.unsaved or usage.forgotten:
                await store.save(usage)

    saving = asyncio.create_task(keep_saving())
    try:
        yield
    finally:
        is_ending.set()
        await saving
        await store.save(usage)  # What was counted during the last write.


def _insert(file: Path, rows: Iterable[Row]) -> None:
    file.touch(0o600)
    with contextlib.closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(_SCHEMA)
        connection.executemany(_INSERT, [(*row, checksums.of_row(tuple(row))) for row in rows])


def _format_1_rows(folder: Path) -> Iterator[Row]:
    """The intact lines of every copy, those that were set aside as damaged too."""
    for path in folder.glob("????-??-??.*"):
        lines = path.read_bytes().splitlines() if path.is_file() else []
        for line in lines:
            checksum, _, row = line.partition(b" ")
            if checksum == checksums.of_bytes(row).encode():
                yield Row(**orjson.loads(row))
