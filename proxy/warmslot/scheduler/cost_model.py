"""What things cost on this model and this machine, as last measured."""

from dataclasses import dataclass, field

from warmslot.cache.transfer import Transfer
from warmslot.llamacpp.capabilities import Capabilities, Resume
from warmslot.plugin import JSON, Reply
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.crowding import Drag, Run

DECAY = 0.9
CALL_SECONDS = 0.001
SAMPLE_TOKENS = 16
GOOD_SAMPLE_TOKENS = 64
"""Shorter runs say more about a call's overhead than about a rate."""


@dataclass(slots=True)
class Ewma:
    """A ratio of decaying sums, so that large samples count for more than small ones."""

    amount: float
    units: float
    is_measured: bool = False
    value: float = field(init=False)

    is_guess: bool = True
    """False once this process or an earlier one has measured it."""

    def __post_init__(self) -> None:
        self.value = self.amount / self.units

    def observe(self, amount: float, units: float) -> None:
        if units > 0:
            self.is_measured = True
            self.is_guess = False
            self.amount = self.amount * DECAY + amount
            self.units = self.units * DECAY + units
            self.value = self.amount / self.units

    def recall(self, value: float) -> None:
        """Start from an earlier process's value. Settings may have changed, so it weighs as little as a guess."""
        self.amount = value * self.units
        self.value = value
        self.is_guess = False


@dataclass(slots=True)
class CostModel:
    """Each rate starts from a guess so light that the first measurement replaces it."""

    capabilities: Capabilities
    prefill: Ewma = field(default_factory=lambda: Ewma(0.002, 1))
    """Seconds a prompt token."""
    decode: Ewma = field(default_factory=lambda: Ewma(0.02, 1))
    """Seconds a generated token."""
    encode: Ewma = field(default_factory=lambda: Ewma(0.01, 0.01))
    """Seconds an image, which its few tokens say little about."""
    prefill_drag: Drag = field(default_factory=Drag)
    decode_drag: Drag = field(default_factory=Drag)
    save: Transfer = field(default_factory=Transfer)
    restore: Transfer = field(default_factory=Transfer)
    size_error: Ewma = field(default_factory=lambda: Ewma(1, 1))
    """The size of real snapshots, over what the self-test's figures foretell."""
    tokens_per_byte: Ewma = field(default_factory=lambda: Ewma(25, 100))
    """Tokens a byte of text."""
    reply: Ewma = field(default_factory=lambda: Ewma(100, 0.5))
    """Tokens a reply."""

    def rates(self) -> JSON:
        """What has been measured of the machine, for `recall`."""
        measured: JSON = {name: rate.value for name, rate in self._speeds.items() if not rate.is_guess}
        return measured | {"save": self.save.samples, "restore": self.restore.samples}

    def recall(self, rates: JSON) -> None:
        for name, rate in self._speeds.items():
            if name in rates:
                rate.recall(rates[name])
        self.save.recall(rates.get("save", []))
        self.restore.recall(rates.get("restore", []))

    @property
    def _speeds(self) -> dict[str, Ewma]:
        return {"prefill": self.prefill, "decode": self.decode, "encode": self.encode}

    @property
    def can_price_restores(self) -> bool:
        """Whether both a restore and the prefill that it would spare have been measured."""
        return bool(self.restore.samples) and not self.prefill.is_guess

    @property
    def restores_whole(self) -> bool:
        """Whether a slot that is saved and restored keeps all its resume points."""
        return self.capabilities.snapshots and self.capabilities.saved is self.capabilities.live

    def snapshot_bytes(self, content: Prefix) -> int:
        return round(self._foretold_bytes(content) * self.size_error.value)

    def save_seconds(self, content: Prefix) -> float:
        return CALL_SECONDS + self.save.value * self.snapshot_bytes(content)

    def restore_seconds(self, content: Prefix) -> float:
        return CALL_SECONDS + self.restore.value * self.snapshot_bytes(content)

    def observe_save(self, content: Prefix, size: int, seconds: float) -> None:
        self.save.observe(seconds, size)
        self.size_error.observe(size, self._foretold_bytes(content))

    def _foretold_bytes(self, content: Prefix) -> float:
        capabilities = self.capabilities
        states = 1
        if capabilities.saved is Resume.CHECKPOINTS:
            states += len(content.checkpoints)
        return content.tokens * capabilities.token_bytes + states * capabilities.state_bytes

    def observe(self, reply: Reply, prompt: Prefix, idle_cells: int | None = None) -> None:
        """`idle_cells` are those of other slots in a unified KV cache, if the request ran alone beside them."""
        timings = reply.extra.get("timings", {})
        if reply.prompt_tokens and not prompt.media_tokens:  # A request may end before the server has counted.
            self.tokens_per_byte.observe(reply.prompt_tokens, len(prompt.text))
        if reply.finish_reason and timings.keys() >= {"prompt_ms", "prompt_n", "predicted_ms", "predicted_n"}:
            self.reply.observe(reply.generated_tokens, 1)
            least_tokens = GOOD_SAMPLE_TOKENS if self.prefill.is_measured else SAMPLE_TOKENS
            if timings["prompt_n"] >= least_tokens:
                self.prefill.observe(timings["prompt_ms"] / 1000, timings["prompt_n"])
            self.decode.observe(timings["predicted_ms"] / 1000, timings["predicted_n"] - 1)
            if idle_cells is not None and not prompt.media_tokens:
                self._observe_drag(timings, prompt.tokens, idle_cells)

    def _observe_drag(self, timings: JSON, prompt_tokens: int, idle_cells: int) -> None:
        evaluated = timings["prompt_n"]
        generated = timings["predicted_n"] - 1
        if evaluated >= GOOD_SAMPLE_TOKENS:
            self.prefill_drag.observe(
                Run(timings["prompt_ms"] / 1000, evaluated, prompt_tokens - evaluated // 2, idle_cells)
            )
        self.decode_drag.observe(
            Run(timings["predicted_ms"] / 1000, generated, prompt_tokens + generated // 2, idle_cells)
        )
