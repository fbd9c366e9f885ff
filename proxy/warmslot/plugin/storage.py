"""A plugin's own store."""

from collections.abc import Sequence
from typing import Any, Protocol


class Storage(Protocol):
    """JSON values for one plugin and one model, kept apart by scope, and kept across restarts.

    It is a cache with a size limit: the values that were used longest ago go first.
    """

    def get(self, scope: str, key: str) -> Any:
        """The value, or None."""

    def get_many(self, scope: str, keys: Sequence[str]) -> dict[str, Any]:
        """The values of those keys that have one."""

    def put(self, scope: str, key: str, value: Any) -> None:
        """Store a value. None removes the key."""
