"""The Llama architecture: its settings and its tensors, as llama.cpp wants them."""

from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import numpy as np
from transformers import PreTrainedConfig

from warmslot.provision.convert.source import UnconvertibleError
from warmslot.provision.convert.tensors import Floats, Tensor

ARCHITECTURE = "LlamaForCausalLM"


def describe(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    rope = _rope(config)
    if getattr(config, "quantization_config", None):
        raise UnconvertibleError("its weights are already quantized for another runtime")
    if config.hidden_act != "silu":
        raise UnconvertibleError(f"its activation is {config.hidden_act}, not silu")
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise UnconvertibleError(f"it uses {rope['rope_type']} RoPE scaling")
    if rope.get("partial_rotary_factor", 1) != 1 or getattr(config, "rope_interleaved", False):
        raise UnconvertibleError("it uses a partial or interleaved RoPE")

    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def arrange(weights: Mapping[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
    """The tensors under their GGUF names and in llama.cpp's layout."""
    shapes = dict(_expected_shapes(config))
    for name in weights.keys() - shapes.keys():
        # Checkpoints may carry a copy of the tied output matrix, or cached frequencies.
        if not name.endswith(("lm_head.weight", "rotary_emb.inv_freq")):
            raise UnconvertibleError(f"it has a tensor that a Llama does not, {name}")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    arranged = {}
    for name, shape in shapes.items():
        tensor = weights.get(name)
        if tensor is None or tensor.shape != shape:
            raise UnconvertibleError(f"it has no tensor {name} of shape {shape}")
        if ".q_proj." in name or ".k_proj." in name:
            tensor = _interleaved(tensor, config.head_dim)
        stem, _, kind = name.rpartition(".")
        arranged[f"{names[stem]}.{kind}"] = tensor

    rope = _rope(config)
    if rope["rope_type"] == "llama3":
        divisors = _llama3_divisors(rope, config.head_dim)
        arranged["rope_freqs.weight"] = Tensor(divisors.shape, lambda: divisors)
    return arranged


def _rope(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(config.rope_parameters)


def _expected_shapes(config: PreTrainedConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    width = config.hidden_size
    inner = config.intermediate_size
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    matrices = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "model.embed_tokens.weight", (config.vocab_size, width)
    for layer in range(config.num_hidden_layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{norm}.weight", (width,)
        for matrix, shape in matrices.items():
            yield f"model.layers.{layer}.{matrix}.weight", shape
            if config.mlp_bias if matrix.startswith("mlp") else config.attention_bias:
                yield f"model.layers.{layer}.{matrix}.bias", shape[:1]
    yield "model.norm.weight", (width,)
    if not config.tie_word_embeddings:
        yield "lm_head.weight", (config.vocab_size, width)


def _interleaved(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows."""
    order = np.arange(tensor.shape[0]).reshape(-1, 2, head_size // 2).transpose(0, 2, 1).ravel()
    return Tensor(tensor.shape, lambda: tensor.load()[order])


def _llama3_divisors(rope: Mapping[str, Any], head_size: int) -> Floats:
    """What to divide each frequency by: `factor` for slow ones, 1 for fast ones, and a ramp between."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), dtype=np.float32)
