"""What things cost on this model and this machine, as last measured."""

from dataclasses import dataclass, field

from warmslot.servers.capabilities import Capabilities

DECAY = 0.9
CALL_SECONDS = 0.001


@dataclass(slots=True)
class Ratio:
    """A ratio of decaying sums, so that large samples count for more than small ones."""

    amount: float
    units: float
    is_measured: bool = False
    value: float = field(init=False)

    def __post_init__(self) -> None:
        self.value = self.amount / self.units

    def observe(self, amount: float, units: float) -> None:
        if units > 0:
            self.is_measured = True
            self.amount = self.amount * DECAY + amount
            self.units = self.units * DECAY + units
            self.value = self.amount / self.units


@dataclass(slots=True)
class Rates:
    """Each starts from a guess so light that the first measurement replaces it."""

    capabilities: Capabilities
    prefill: Ratio = field(default_factory=lambda: Ratio(0.002, 1))
    """Seconds a prompt token."""
    decode: Ratio = field(default_factory=lambda: Ratio(0.02, 1))
    """Seconds a generated token."""
    encode: Ratio = field(default_factory=lambda: Ratio(0.01, 0.01))
    """Seconds a picture, which its few tokens say little about."""
    save: Ratio = field(default_factory=lambda: Ratio(0.004, 4e6))
    """Seconds a byte."""
    restore: Ratio = field(default_factory=lambda: Ratio(0.004, 4e6))
    density: Ratio = field(default_factory=lambda: Ratio(25, 100))
    """Tokens a byte of text."""
    reply: Ratio = field(default_factory=lambda: Ratio(100, 0.5))
    """Tokens a reply."""

    def save_seconds(self, tokens: int) -> float:
        return CALL_SECONDS + self.save.value * self.capabilities.snapshot_size(tokens)

    def restore_seconds(self, tokens: int) -> float:
        return CALL_SECONDS + self.restore.value * self.capabilities.snapshot_size(tokens)

    def tokens_in(self, length: int) -> int:
        return round(length * self.density.value)
