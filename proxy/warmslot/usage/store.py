"""The totals, on disk. Unlike the rest of the state folder they are no cache: nothing could bring them back.

A day is a file with a line for each name and model: a checksum, a space, and a JSON object. It is written twice.
Counts only grow, so the greater of two intact lines is the later, and damage to one file loses nothing.
"""

import asyncio
import contextlib
import logging
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from pathlib import Path

import orjson
import xxhash

from warmslot.plugin import JSON
from warmslot.provision.files import staged
from warmslot.usage.totals import COUNTS, MAX_DAYS, Usage

log = logging.getLogger(__name__)

FOLDER = Path("usage", "v1")
COPIES = ("a", "b")
SAVE_SECONDS = 2.0


class UsageStore:
    def __init__(self, state: Path) -> None:
        self._folder = state / FOLDER
        self._damaged: list[Path] = []
        self._is_failing = False

    def read(self) -> Usage:
        """Changes no file, so it needs no lock."""
        usage = Usage()
        for day in sorted({path.stem for path in self._folder.glob("????-??-??.?")})[-MAX_DAYS:]:
            first, second = (self._rows(self._folder / f"{day}.{copy}") for copy in COPIES)
            for row in first if first == second else first + second:
                usage.days[day][row["name"]][row["model"]] |= Counter({count: row[count] for count in COUNTS})
            if first != second:
                usage.unsaved.add(day)
        usage.unsaved.update(path.stem for path in self._damaged)
        return usage

    async def save(self, usage: Usage) -> None:
        """A failing disk fails no request. What could not be written is tried again."""
        days, usage.unsaved = usage.unsaved & usage.days.keys(), set()
        try:
            await asyncio.to_thread(self._write, {day: _encode(usage.rows(day)) for day in days})
        except OSError as error:
            if not self._is_failing:
                log.warning("Can't save usage in %s: %s. It is still counted in memory.", self._folder, error)
            self._is_failing = True
            usage.unsaved |= days
        else:
            self._is_failing = False

    def _rows(self, path: Path) -> list[JSON]:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return []
        except OSError:
            data = b"unreadable"
        lines = [line.partition(b" ") for line in data.splitlines()]
        rows = [orjson.loads(row) for checksum, _, row in lines if checksum == _checksum(row)]
        if len(rows) < len(lines):
            log.warning("%s is damaged. Its intact lines are used, with those of the day's other copy.", path)
            self._damaged.append(path)
        return rows

    def _write(self, days: dict[str, bytes]) -> None:
        while self._damaged:
            path = self._damaged.pop()
            shutil.move(path, f"{path}.damaged")
        for day, data in days.items():
            for copy in COPIES:
                with staged(self._folder / f"{day}.{copy}") as scratch:
                    scratch.touch(0o600)
                    scratch.write_bytes(data)


@contextlib.asynccontextmanager
async def kept_usage(state: Path, usage: Usage, known: Usage) -> AsyncIterator[None]:
    """Add the folder's totals to `usage`, which has `known` of them already. Save it as it changes, and at the end."""
    store = UsageStore(state)
    is_ending = asyncio.Event()
    usage.catch_up(known, await asyncio.to_thread(store.read))

    async def keep_saving() -> None:
        while not is_ending.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_ending.wait(), SAVE_SECONDS)
            if usage.unsaved:
                await store.save(usage)

    saving = asyncio.create_task(keep_saving())
    try:
        yield
    finally:
        is_ending.set()
        await saving
        await store.save(usage)  # What was counted during the last write.


def _encode(rows: Iterable[JSON]) -> bytes:
    return b"".join(b"%s %s\n" % (_checksum(row), row) for row in map(orjson.dumps, rows))


def _checksum(row: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(row).encode()
