"""What things cost on this model and this machine, as last measured."""

from dataclasses import dataclass, field

from warmslot.llamacpp.capabilities import Capabilities

DECAY = 0.9
CALL_SECONDS = 0.001


@dataclass(slots=True)
class Ewma:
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
class CostModel:
    """Each starts from a guess so light that the first measurement replaces it."""

    capabilities: Capabilities
    prefill: Ewma = field(default_factory=lambda: Ewma(0.002, 1))
    """Seconds a prompt token."""
    decode: Ewma = field(default_factory=lambda: Ewma(0.02, 1))
    """Seconds a generated token."""
    encode: Ewma = field(default_factory=lambda: Ewma(0.01, 0.01))
    """Seconds a picture, which its few tokens say little about."""
    save: Ewma = field(default_factory=lambda: Ewma(0.004, 4e6))
    """Seconds a byte."""
    restore: Ewma = field(default_factory=lambda: Ewma(0.004, 4e6))
    tokens_per_byte: Ewma = field(default_factory=lambda: Ewma(25, 100))
    """Tokens a byte of text."""
    reply: Ewma = field(default_factory=lambda: Ewma(100, 0.5))
    """Tokens a reply."""

    def save_seconds(self, tokens: int) -> float:
        return CALL_SECONDS + self.save.value * self.capabilities.snapshot_size(tokens)

    def restore_seconds(self, tokens: int) -> float:
        return CALL_SECONDS + self.restore.value * self.capabilities.snapshot_size(tokens)

    def tokens_in(self, length: int) -> int:
        return round(length * self.tokens_per_byte.value)
