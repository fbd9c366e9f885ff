"""Who is asking."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    id: str = ""
    """What its limits are counted under. It is never shown."""

    name: str = ""
    """What records and logs show."""

    scope: str = ""
    """Callers with the same scope share a cache. From `authenticate`, an empty one means a cache of its own."""

    admin: bool = False
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
