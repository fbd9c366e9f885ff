"""Estimating the memory that a model's server will take, before it is started."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from warmslot.llamacpp.flags import (
    KEY_TYPE_FLAGS,
    VALUE_TYPE_FLAGS,
    number_of,
    value_of,
)
from warmslot.llamacpp.layout import Layout

BUFFERS = 0.1
"""Compute buffers, as a share of the weights."""
CHECKPOINT_FLAGS = ("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints")
CELL_PADDING = 256
CHECKPOINT_BYTES = 1024**3
FEWEST_CHECKPOINTS = 6
"""A turn makes up to three. Six serve a regeneration and an edit of the last message, and each three more a turn."""
MOST_CHECKPOINTS = 16
_CACHE_TYPE_BYTES = {"f32": 4.0, "q8_0": 1.07, "q5_1": 0.75, "q5_0": 0.69, "q4_1": 0.63, "q4_0": 0.57, "iq4_nl": 0.57}


def number(metadata: Mapping[str, Any], key: str) -> int:
    """`key` is without the architecture's name. 0 if the model has no such number."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    return value if isinstance(value, int) else 0


def trained_context(metadata: Mapping[str, Any]) -> int:
    return number(metadata, "context_length")


def conversation_tokens(layout: Layout, metadata: Mapping[str, Any]) -> int | None:
    total = layout.capacity or trained_context(metadata)
    return min(total // layout.streams, layout.slot_context or total) or None


def checkpoints(metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """How many a slot keeps: the user's number, or as many as their size allows."""
    ours = min(max(CHECKPOINT_BYTES // max(state_bytes(metadata, args), 1), FEWEST_CHECKPOINTS), MOST_CHECKPOINTS)
    return number_of(args, *CHECKPOINT_FLAGS, default=ours)


def state_bytes(metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """One checkpoint: the recurrent layers' state, or the windows' keys and values. Too high if other layers hide."""
    layers = number(metadata, "block_count")
    interval = number(metadata, "full_attention_interval")
    width = number(metadata, "ssm.state_size") + number(metadata, "ssm.conv_kernel")
    recurrent = 4 * width * number(metadata, "ssm.inner_size") * (layers - (layers // interval if interval else 0))
    return recurrent + round(number(metadata, "attention.sliding_window") * _token_bytes(metadata, args))


def window(metadata: Mapping[str, Any]) -> int:
    """The tokens of its sliding window. 0 if it has none, or a recurrent state too, which can never go back."""
    is_recurrent = number(metadata, "ssm.state_size") or number(metadata, "shortconv.l_cache")
    return 0 if is_recurrent else number(metadata, "attention.sliding_window")


def window_slack(window: int, layout: Layout, micro_batch: int) -> int:
    """The cells that the server gives a window's cache beyond one window."""
    if not window:
        return 0
    cells = window * (layout.slots if layout.unified else 1) + micro_batch
    return math.ceil(cells / CELL_PADDING) * CELL_PADDING - window


def server_bytes(weights: int, layout: Layout, metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """Counts full attention in every layer that may have it, so it is too high for sliding-window models."""
    states = layout.slots * (1 + checkpoints(metadata, args)) * state_bytes(metadata, args)
    return loaded_bytes(weights, layout, metadata, args) + states


def loaded_bytes(weights: int, layout: Layout, metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """The same before it has served anything, and so without checkpoints."""
    tokens = layout.capacity or trained_context(metadata)
    return round(weights * (1 + BUFFERS) + tokens * _cell_bytes(metadata, args))


def tokens_in(room: float, layout: Layout, metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """The longest conversation for which the KV caches fit in this many bytes."""
    tokens = min(room / max(_cell_bytes(metadata, args) * layout.streams, 1), sys.maxsize)
    return int(tokens) // CELL_PADDING * CELL_PADDING


def is_exact(metadata: Mapping[str, Any]) -> bool:
    """Whether every layer keeps keys and values for every token, as the estimates assume."""
    signs = ("attention.sliding_window", "attention.kv_lora_rank", "ssm.state_size", "shortconv.l_cache")
    return bool(number(metadata, "attention.head_count_kv")) and not any(number(metadata, key) for key in signs)


def _cell_bytes(metadata: Mapping[str, Any], args: Sequence[str]) -> float:
    return _token_bytes(metadata, args) / max(number(metadata, "full_attention_interval"), 1)


def _token_bytes(metadata: Mapping[str, Any], args: Sequence[str]) -> float:
    heads = number(metadata, "attention.head_count")
    width = number(metadata, "attention.key_length") or number(metadata, "embedding_length") // max(heads, 1)
    values = number(metadata, "block_count") * (number(metadata, "attention.head_count_kv") or heads) * width
    types = value_of(args, *KEY_TYPE_FLAGS), value_of(args, *VALUE_TYPE_FLAGS)
    return values * sum(_CACHE_TYPE_BYTES.get(name or "", 2.0) for name in types)
