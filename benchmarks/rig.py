"""What a workload runs on. Every contender is given the same."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.support import models
from warmslot.plugin import JSON


@dataclass(frozen=True)
class Model:
    """The files are built when first asked for."""

    weights: Callable[[], Path]
    projector: Callable[[], Path] | None = None


MODELS = {
    "one-layer": Model(models.one_layer_model),
    "sliding-window": Model(models.sliding_window_model),
    "hybrid": Model(models.hybrid_model),
    "plain": Model(models.tiny_model),
    "recurrent": Model(models.recurrent_model),
    "projector": Model(models.one_layer_model, models.tiny_projector),
    "full": Model(models.full_model),
}


@dataclass(frozen=True, kw_only=True)
class Rig:
    model: Model = MODELS["one-layer"]
    slots: int = 4
    context: int = 4096
    replicas: int = 1
    threads: int = 1

    names: tuple[str, ...] = ("chat",)
    """Each is the same model, and only one may be loaded at a time."""

    template: Path | None = None
    """In place of the model's own."""

    plugins: JSON = field(default_factory=dict)
    """Settings for Warmslot alone."""

    @property
    def args(self) -> list[str]:
        """The flags that a user would give to llama-server, with or without a proxy."""
        template = ["--chat-template-file", str(self.template)] if self.template else []
        return ["--threads", str(self.threads), *template]
