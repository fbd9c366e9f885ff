"""Remembering what was worked out from requests, where it is not known whose they were."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import cachetools

K = TypeVar("K")
V = TypeVar("V")
P = ParamSpec("P")

_memos: "weakref.WeakValueDictionary[int, Memo[Any, Any]]" = weakref.WeakValueDictionary()


class Memo(cachetools.LRUCache[K, V]):
    """An LRU cache of results that can be worked out again. It is emptied whenever anything is forgotten.

    `limit` bounds the sum of `size_of` over the values. Hold `lock` to use it from another thread.
    """

    def __init__(self, limit: int, size_of: Callable[[V], int] | None = None) -> None:
        super().__init__(limit, size_of)
        self.lock = threading.Lock()
        _memos[id(self)] = self


def memoized(limit: int, size_of: Callable[[Any], int] | None = None) -> Callable[[Callable[P, V]], Callable[P, V]]:
    """Keep a function's results in a `Memo`."""
    memo = Memo[Any, Any](limit, size_of)
    return cachetools.cached(memo, lock=memo.lock)


def clear_memos() -> None:
    for memo in list(_memos.values()):
        with memo.lock:
            memo.clear()
