"""Who is asking."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    id: str = ""
    """What its limits are counted under. It is never shown."""

    name: str = ""
    """What records and logs show, and what usage is counted under."""

    scope: str = ""
    """Callers with the same scope share a cache. From `authenticate`, an empty one means a cache of its own."""

    admin: bool = False
    max_concurrent: int | None = None
    requests_per_minute: int | None = None

    tokens_per_day: int | None = None
    """Evaluated and generated, by all callers of this name together."""

    weight: float = 1.0
    """Its share of a busy model's work, beside those of the others that wait."""

    def __post_init__(self) -> None:
        if not 0 < self.weight < math.inf:
            raise ValueError(f"A caller's weight must be above 0, not {self.weight}")
