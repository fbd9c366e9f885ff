"""How fast snapshots move, and the files that keep measured rates over a restart: format 1."""

import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from warmslot.checksums import CacheFile

RATES_FOLDER = "rates/v1"
TRANSFER_SAMPLES = 4
TRANSFER_MEMORY_SECONDS = 600


@dataclass(slots=True)
class Transfer:
    """Seconds a byte, for saves, for restores, or for fetches from a tier.

    A transfer that looks too slow is not made, so a bad sample would never be corrected. Therefore the best of the
    latest samples counts, and old ones expire, until the guess is back. That is never above a measured rate.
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
        rate = seconds / max(size, 1)
        self._samples.append((rate, time.monotonic()))
        self.guess = min(self.guess, rate)

    @property
    def samples(self) -> list[float]:
        return [rate for rate, _ in self._samples]

    def recall(self, samples: list[float]) -> None:
        """Take those of an earlier process."""
        for rate in samples:
            self.observe(rate, 1)


def rates_file(state: Path | None, name: str) -> CacheFile:
    return CacheFile(state and state / RATES_FOLDER / f"{name}.json")
