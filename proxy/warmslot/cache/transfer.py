"""How fast snapshots move."""

import time
from collections import deque
from dataclasses import dataclass, field

TRANSFER_SAMPLES = 4
TRANSFER_MEMORY_SECONDS = 600


@dataclass(slots=True)
class Transfer:
    """Seconds a byte, for saves, for restores, or for fetches from a tier.

    A transfer that looks too slow is not made, so a bad sample would never be corrected. Therefore the best of the
    latest samples counts, and old ones expire, until the first guess is back.
    """

    guess: float = 1e-9
    _samples: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=TRANSFER_SAMPLES))

    @property
    def value(self) -> float:
        recent = [rate for rate, at in self._samples if time.monotonic() - at < TRANSFER_MEMORY_SECONDS]
        if len(recent) < TRANSFER_SAMPLES:
            recent.append(self.guess)
        return min(recent)

    def observe(self, seconds: float, size: int) -> None:
        self._samples.append((seconds / max(size, 1), time.monotonic()))
