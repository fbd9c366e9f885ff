"""A plugin's own store."""

from collections.abc import Sequence
from typing import Any, Protocol

import orjson


class Storage(Protocol):
    """JSON values for one plugin and one model, kept apart by scope, and kept across restarts.

    It is a cache with a size limit. The scope that holds most loses values first, from the one used longest ago.
    What is stored for a request that is then refused, from `rewrite_request` on, is dropped.
    """

    def get(self, scope: str, key: str) -> Any:
        """The value, or None."""

    def get_many(self, scope: str, keys: Sequence[str]) -> dict[str, Any]:
        """The values of those keys that have one."""

    def put(self, scope: str, key: str, value: Any) -> None:
        """Store a value. None removes the key."""


class ScratchStorage:
    """A `Storage` that starts empty and ends with its plugin."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], bytes] = {}

    def get(self, scope: str, key: str) -> Any:
        return orjson.loads(self._values.get((scope, key), b"null"))

    def get_many(self, scope: str, keys: Sequence[str]) -> dict[str, Any]:
        return {key: value for key in keys if (value := self.get(scope, key)) is not None}

    def put(self, scope: str, key: str, value: Any) -> None:
        self._values[scope, key] = orjson.dumps(value)
