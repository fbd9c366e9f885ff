"""Estimating the memory that a model's server will take, before it is started."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmslot.llamacpp.flags import value_of
from warmslot.llamacpp.layout import Layout

BUFFERS = 0.1
"""Compute buffers, as a share of the weights."""
_CACHE_TYPE_BYTES = {"f32": 4.0, "q8_0": 1.07, "q5_1": 0.75, "q5_0": 0.69, "q4_1": 0.63, "q4_0": 0.57, "iq4_nl": 0.57}


def _number(metadata: Mapping[str, Any], key: str) -> int:
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    return value if isinstance(value, int) else 0


def conversation_tokens(layout: Layout, metadata: Mapping[str, Any]) -> int | None:
    total = layout.capacity or _number(metadata, "context_length")
    return min(total if layout.unified else total // layout.slots, layout.slot_context or total) or None


def server_bytes(weights: int, layout: Layout, metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """Counts full attention in every layer, so it is too high for sliding-window and hybrid models."""
    heads = _number(metadata, "attention.head_count")
    width = _number(metadata, "attention.key_length") or _number(metadata, "embedding_length") // max(heads, 1)
    values = _number(metadata, "block_count") * (_number(metadata, "attention.head_count_kv") or heads) * width
    types = value_of(args, "-ctk", "--cache-type-k"), value_of(args, "-ctv", "--cache-type-v")
    token_bytes = values * sum(_CACHE_TYPE_BYTES.get(name or "", 2.0) for name in types)
    return round(weights * (1 + BUFFERS) + token_bytes * (layout.capacity or _number(metadata, "context_length")))
