"""Estimating the memory that a model's server will take, before it is started."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from warmslot.llamacpp.flags import number_of, value_of
from warmslot.llamacpp.layout import Layout

BUFFERS = 0.1
"""Compute buffers, as a share of the weights."""
CHECKPOINT_FLAGS = ("--ctx-checkpoints", "-ctxcp", "--swa-checkpoints")
CELL_PADDING = 256
CHECKPOINT_BYTES = 1024**3
FEWEST_CHECKPOINTS, MOST_CHECKPOINTS = 6, 16
"""A turn makes up to three. Six serve a regeneration and an edit of the last message, and each three more a turn."""
_CACHE_TYPE_BYTES = {"f32": 4.0, "q8_0": 1.07, "q5_1": 0.75, "q5_0": 0.69, "q4_1": 0.63, "q4_0": 0.57, "iq4_nl": 0.57}


def _number(metadata: Mapping[str, Any], key: str) -> int:
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    return value if isinstance(value, int) else 0


def trained_context(metadata: Mapping[str, Any]) -> int:
    return _number(metadata, "context_length")


def conversation_tokens(layout: Layout, metadata: Mapping[str, Any]) -> int | None:
    total = layout.capacity or trained_context(metadata)
    return min(total // layout.streams, layout.slot_context or total) or None


def checkpoints(metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """How many a slot keeps: the user's number, or as many as their size allows."""
    ours = min(max(CHECKPOINT_BYTES // max(state_bytes(metadata, args), 1), FEWEST_CHECKPOINTS), MOST_CHECKPOINTS)
    return number_of(args, *CHECKPOINT_FLAGS, default=ours)


def state_bytes(metadata: Mapping[str, Any], args: Sequence[str]) -> int:
    """One checkpoint: the recurrent layers' state, or the windows' keys and values. Too high if other layers hide."""
    layers = _number(metadata, "block_count")
    interval = _number(metadata, "full_attention_interval")
    width = _number(metadata, "ssm.state_size") + _number(metadata, "ssm.conv_kernel")
    recurrent = 4 * width * _number(metadata, "ssm.inner_size") * (layers - (layers // interval if interval else 0))
    return recurrent + round(_number(metadata, "attention.sliding_window") * _token_bytes(metadata, args))


def window(metadata: Mapping[str, Any]) -> int:
    """The tokens of its sliding window. 0 if it has none, or a recurrent state too, which can never go back."""
    is_recurrent = _number(metadata, "ssm.state_size") or _number(metadata, "shortconv.l_cache")
    return 0 if is_recurrent else _number(metadata, "attention.sliding_window")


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
    return bool(_number(metadata, "attention.head_count_kv")) and not any(_number(metadata, key) for key in signs)


def _cell_bytes(metadata: Mapping[str, Any], args: Sequence[str]) -> float:
    return _token_bytes(metadata, args) / max(_number(metadata, "full_attention_interval"), 1)


def _token_bytes(metadata: Mapping[str, Any], args: Sequence[str]) -> float:
    heads = _number(metadata, "attention.head_count")
    width = _number(metadata, "attention.key_length") or _number(metadata, "embedding_length") // max(heads, 1)
    values = _number(metadata, "block_count") * (_number(metadata, "attention.head_count_kv") or heads) * width
    types = value_of(args, "-ctk", "--cache-type-k"), value_of(args, "-ctv", "--cache-type-v")
    return values * sum(_CACHE_TYPE_BYTES.get(name or "", 2.0) for name in types)
