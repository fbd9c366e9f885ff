"""Recognising an embedding or rerank model from its file, and the flags that it needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from warmslot.llamacpp.flags import (
    BATCH_FLAGS,
    ENCODER_FLAGS,
    MICRO_BATCH_FLAGS,
    number_of,
    value_of,
)
from warmslot.llamacpp.metadata import read_header

DEFAULT_INPUT_TOKENS = 2048
"""An input is evaluated in one micro-batch, whose buffers can grow with the square of its length."""

MISRANKS = (
    "this reranker needs token types, which tell it where the query ends, and llama-server does not pass them. Its "
    "scores and their order would be wrong. Use a reranker that has none, such as bge-reranker-v2-m3 or "
    "Qwen3-Reranker, or set `ignore_token_types: true` on this model to accept that."
)

_POOLING = {1: "mean", 2: "cls", 3: "last", 4: "rank"}


@dataclass(frozen=True)
class Encoder:
    pooling: str
    """As `--pooling` names it."""

    context: int | None

    has_token_types: bool

    @classmethod
    def of(cls, path: Path, metadata: Mapping[str, Any]) -> Self | None:
        """None for any other kind of model. A BERT reranker names no pooling, and is told by its classifier."""
        prefix = f"{metadata.get('general.architecture')}."
        own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        pooling = _POOLING.get(own.get("pooling_type", 0))
        if "decision.type" in own or not (pooling or own.get("attention.causal") is False):
            return None
        return cls(
            pooling or ("rank" if read_header(path).has_classifier else "mean"),
            own.get("context_length"),
            has_token_types=metadata.get("tokenizer.ggml.token_type_count", 0) > 1,
        )

    def flags(self, args: Sequence[str], context: int | None) -> Iterator[str]:
        """Those that the user's `args` leave open. `context` is the configured one, if any."""
        if not any(flag in args for flag in ENCODER_FLAGS):
            yield "--embeddings"
        if not _pooling_in(args):
            yield from ("--pooling", self.pooling)
        wanted = context or DEFAULT_INPUT_TOKENS
        chosen = number_of(args, *MICRO_BATCH_FLAGS) or number_of(args, *BATCH_FLAGS)
        tokens = str(chosen or min(wanted, self.context or wanted))
        for names in (MICRO_BATCH_FLAGS, BATCH_FLAGS):
            if not value_of(args, *names):
                yield from (names[-1], tokens)

    def misranks(self, args: Sequence[str]) -> bool:
        """llama-server gives every token the first type, so such a model can't tell where the document starts."""
        return self.has_token_types and _pooling_in(args) == "rank"


def outputs_of(encoder: Encoder | None, args: Sequence[str]) -> tuple[str, ...]:
    """What a model gives when it is started with the user's `args`."""
    if (_pooling_in(args) or (encoder and encoder.pooling)) == "rank":
        return ("rerank",)
    if encoder:
        return ("embeddings",)
    return ("text", "embeddings") if any(flag in args for flag in ENCODER_FLAGS) else ("text",)


def _pooling_in(args: Sequence[str]) -> str | None:
    return "rank" if "--rerank" in args or "--reranking" in args else value_of(args, "--pooling")
