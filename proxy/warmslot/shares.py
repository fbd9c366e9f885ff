"""Who gives way when a store that scopes share is full."""

import time
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from warmslot.erasure import Erasure

K = TypeVar("K", bound=tuple[Any, ...])
V = TypeVar("V")

LARGE_SHARE = 1 / 8

account: ContextVar[str | None] = ContextVar("account", default=None)
"""The scope of the key whose call is being served. A client can narrow its scope at will, but not leave its account."""


class Shares:
    """What each holder has of a store. The one that holds most gives way first.

    Among small holders, the one that added something longest ago does. If size counted there too, those who have left
    would fill the store for good.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._large: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __getitem__(self, holder: str) -> int:
        return self._sizes.get(holder, 0)

    def add(self, holder: str, size: int) -> None:
        """A negative size takes away."""
        total = self._sizes[holder] = self[holder] + size
        if not total:
            del self._sizes[holder]
        elif size > 0:
            self._sizes.move_to_end(holder)
        if total > LARGE_SHARE * self._limit:
            self._large.add(holder)
        else:
            self._large.discard(holder)

    def largest(self) -> str | None:
        """None if all holders are small."""
        return max(sorted(self._large), key=self.__getitem__, default=None)

    def next_to_give_way(self) -> str:
        largest = self.largest()
        return next(iter(self._sizes)) if largest is None else largest


class ScopeShares:
    """What each scope has of a store. An account gives way as a whole, so more scopes gain a client no more room.

    A scope belongs to the `account` whose call first added to it.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._accounts = Shares(limit)
        self._scopes: dict[str, Shares] = {}
        self._account_of: dict[str, str] = {}

    def add(self, scope: str, size: int) -> None:
        """A negative size takes away."""
        holder = self._account_of.setdefault(scope, account.get() or scope)
        scopes = self._scopes.setdefault(holder, Shares(self._limit))
        self._accounts.add(holder, size)
        scopes.add(scope, size)
        if not scopes[scope]:
            del self._account_of[scope]
        if not scopes:
            del self._scopes[holder]

    def account_of(self, scope: str) -> str:
        return self._account_of.get(scope, "")

    def largest(self) -> str | None:
        """A scope of the account that holds most. None if all accounts are small."""
        holder = self._accounts.largest()
        return None if holder is None else self._scopes[holder].next_to_give_way()

    def next_to_give_way(self) -> str:
        return self._scopes[self._accounts.next_to_give_way()].next_to_give_way()


class ScopedCache(Generic[K, V]):
    """Values in memory, under keys that start with a scope. No client can push out all that the others have.

    `limit` bounds the sum of `size_of` over the values. A value that is larger than that is not kept.
    """

    def __init__(self, limit: int, size_of: Callable[[V], int] = lambda value: 1) -> None:
        self._limit = limit
        self._size_of = size_of
        self._shares = ScopeShares(limit)
        self._scopes: dict[str, OrderedDict[K, V]] = {}
        self._used: dict[K, float] = {}
        self.size = 0

    def __contains__(self, key: K) -> bool:
        return key in self._scopes.get(key[0], ())

    def get(self, key: K) -> V | None:
        if key not in self:
            return None
        values = self._scopes[key[0]]
        values.move_to_end(key)
        self._used[key] = time.time()
        return values[key]

    def __setitem__(self, key: K, value: V) -> None:
        self.discard(key)
        if self._size_of(value) > self._limit:
            return
        self._scopes.setdefault(key[0], OrderedDict())[key] = value
        self._used[key] = time.time()
        self._count(key[0], self._size_of(value))
        while self.size > self._limit:
            self.discard(next(iter(self._scopes[self._shares.next_to_give_way()])))

    def discard(self, key: K) -> None:
        if key in self:
            values = self._scopes[key[0]]
            self._count(key[0], -self._size_of(values.pop(key)))
            del self._used[key]
            if not values:
                del self._scopes[key[0]]

    def forget(self, erasure: Erasure) -> None:
        """Call this from the `forget` hook."""
        for scope, values in list(self._scopes.items()):
            holder = self._shares.account_of(scope)
            for key in list(values):
                if not erasure.covers(scope, holder, self._used[key]):
                    break  # The rest were used later.
                self.discard(key)

    def _count(self, scope: str, size: int) -> None:
        self.size += size
        self._shares.add(scope, size)
