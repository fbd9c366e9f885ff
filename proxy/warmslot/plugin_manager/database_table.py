"""The rows of the plugins' database, and which of them go when it is full."""

import contextlib
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from warmslot import checksums
from warmslot.plugin_manager.database_file import INSERT
from warmslot.shares import Shares

Owner: TypeAlias = tuple[str, str, str]
"""A model, a plugin and a scope."""

ROW_OVERHEAD = 200
TOUCH_SHARE = 1 / 16
"""A read marks a value as used only once this much of the limit has been written since, as that rewrites its row."""
MAX_ROWS = 1000
"""How many rows one call marks or evicts, since streams wait meanwhile. Later calls do the rest."""
MAX_EXCESS = 1 / 4
"""How far over its limit that may leave the database."""
EVICTION_SHARE = 1 / 64
"""How much of the limit a scope loses before the scopes are compared again."""

_OWNED = "model = ? AND plugin = ? AND scope = ?"
_SIZE = f"ifnull(length(value) + length(key), 0) + {ROW_OVERHEAD}"
_READ = f"""SELECT key, version, value, checksum, used < ? OR date < ?, rowid FROM entries
    WHERE {_OWNED} AND key IN ({{}})"""
_OLDEST = f"SELECT rowid, {_SIZE} FROM entries WHERE account = ? AND scope = ? ORDER BY used"
_KEYS_A_READ = 500


class Value(NamedTuple):
    version: int
    data: bytes | None
    """None removes the key."""

    account: str
    """The scope of the key that wrote it. A client can narrow its scope at will, but not leave its account."""


class Table:
    """For eviction, age is counted in bytes written. A row's `date` is its last use by the clock.

    The caller locks, and handles sqlite3.Error.
    """

    def __init__(self, connection: sqlite3.Connection, limit: int) -> None:
        self.connection = connection
        self._limit = limit
        self.size = 0
        self._accounts = Shares(limit)
        self._scopes: defaultdict[str, Shares] = defaultdict(lambda: Shares(limit))
        self._changes: list[tuple[str, str, int]] = []
        self.has_met_damage = False
        sizes = f"SELECT account, scope, total({_SIZE}) FROM entries GROUP BY account, scope ORDER BY max(used)"
        for account, scope, size in connection.execute(sizes):
            self._add_size(_text(account), _text(scope), int(size))
        (newest,) = connection.execute("SELECT max(used) FROM entries WHERE used BETWEEN 0 AND 1e15").fetchone()
        self.clock = int(newest or 0) + 1
        (earliest,) = connection.execute("SELECT min(date) FROM entries WHERE typeof(date) = 'real'").fetchone()
        self.earliest: float = math.inf if earliest is None else earliest
        """No date is earlier, nor was that of any value since replaced, of which free pages may hold a copy."""

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._changes = []
        try:
            with self.connection:
                yield
        except sqlite3.Error:
            for account, scope, size in self._changes:
                self._add_size(account, scope, -size)
            raise

    def read(self, owner: Owner, keys: Sequence[str], lag: float) -> tuple[list[tuple[str, int, bytes]], list[int]]:
        """Each key that has a value, with its version and data; and the rows that are due for a `touch`.

        A date may `lag` this many seconds behind.
        """
        found = []
        stale = []
        long_ago = self.clock - TOUCH_SHARE * self._limit, time.time() - lag
        for start in range(0, len(keys), _KEYS_A_READ):
            some = keys[start : start + _KEYS_A_READ]
            rows = self.connection.execute(_READ.format(",".join("?" * len(some))), (*long_ago, *owner, *some))
            for name, version, value, stored, is_stale, rowid in rows:
                key = _text(name)
                if not isinstance(value, bytes) or stored != checksums.of_row((*owner, key, version), value):
                    self.has_met_damage = True
                    continue
                found.append((key, version, value))
                if is_stale:
                    stale.append(rowid)
        return found, stale

    def touch(self, rows: list[int]) -> None:
        update = "UPDATE entries SET used = ?, date = ? WHERE rowid = ?"
        self.connection.executemany(update, [(self.clock, time.time(), row) for row in rows[:MAX_ROWS]])

    def write(self, owner: Owner, key: str, value: Value) -> bool:
        """Returns whether it had room."""
        scope = owner[2]
        query = f"SELECT rowid, account, {_SIZE} FROM entries WHERE {_OWNED} AND key = ?"
        for rowid, account, size in self.connection.execute(query, (*owner, key)).fetchall():
            self._delete(rowid, _text(account), scope, size)
        if value.data is None:
            return True
        size = len(value.data) + len(key) + ROW_OVERHEAD
        if size > self._limit:
            return False
        self.clock += size
        checksum = checksums.of_row((*owner, key, value.version), value.data)
        date = time.time()
        self.earliest = min(self.earliest, date)
        row = (date, value.account, *owner, key, value.version, self.clock, checksum, value.data)
        self.connection.execute(INSERT, row)
        self._change_size(value.account, scope, size)
        return not self.evict() or bool(self.connection.execute(query, (*owner, key)).fetchall())

    def evict(self, most: float = MAX_ROWS) -> int:
        """Remove the oldest values of the account, and its scope, that must give way. Returns how many went."""
        count = 0
        while (excess := self.size - self._limit) > 0:
            if count >= most and excess <= MAX_EXCESS * self._limit:
                break
            account = self._accounts.next_to_give_way()
            scope = self._scopes[account].next_to_give_way()
            rows = self._oldest(account, scope, min(excess, EVICTION_SHARE * self._limit))
            for rowid, size in rows:
                self._delete(rowid, account, scope, size)
            if not rows:  # Damage has made the sizes wrong.
                self._change_size(account, scope, -self._scopes[account][scope])
            count += len(rows)
        return count

    def _oldest(self, account: str, scope: str, wanted: float) -> list[tuple[int, int]]:
        oldest = []
        with contextlib.closing(self.connection.execute(_OLDEST, (account, scope))) as rows:
            for rowid, size in rows:
                oldest.append((rowid, size))
                wanted -= size
                if wanted <= 0 or len(oldest) == MAX_ROWS:
                    break
        return oldest

    def _delete(self, rowid: int, account: str, scope: str, size: int) -> None:
        self.connection.execute("DELETE FROM entries WHERE rowid = ?", [rowid])
        self._change_size(account, scope, -size)

    def _change_size(self, account: str, scope: str, size: int) -> None:
        self._changes.append((account, scope, size))
        self._add_size(account, scope, size)

    def _add_size(self, account: str, scope: str, size: int) -> None:
        self.size += size
        self._accounts.add(account, size)
        self._scopes[account].add(scope, size)
        if not self._scopes[account]:
            del self._scopes[account]


def _text(stored: object) -> str:
    return stored.decode(errors="replace") if isinstance(stored, bytes) else ""
