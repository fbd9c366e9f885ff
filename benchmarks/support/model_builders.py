"""Small GGUF files for tests, made from a real model's metadata."""

import functools
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

Shapes: TypeAlias = dict[str, tuple[int, ...]]
"""Of tensors, by name."""

SMOLLM2_WIDTH = 576
SMOLLM2_VOCABULARY = 49152
CONTEXT = 8192
WIDTH = 64
HEAD = 32
INNER = 128
TOKENS = "tokenizer.ggml.tokens"
# llama.cpp frames an idefics3 image with two tokens that SmolLM2 lacks. They replace two idle ones.
IMAGE_MARKERS = {"<jupyter_script>": "<fake_token_around_image>", "<empty_output>": "<global-img>"}
LARGE_TENSOR = 4096 * 1024


@dataclass(frozen=True, kw_only=True)
class Geometry:
    layers: int = 2
    width: int = WIDTH
    inner: int = INNER
    context: int = CONTEXT
    writes_words: bool = False

    # Of attention layers.
    heads: int = 2
    kv_heads: int = 1
    head: int = HEAD

    # Of recurrent layers.
    state: int = 32
    key_heads: int = 2
    value_heads: int = 4


TINY = Geometry()
TINY_HYBRID = Geometry(layers=4)


def first_layer(source: Path, path: Path) -> None:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, "llama")
    _copy_fields(reader, writer, ("llama.", "tokenizer."), but=("llama.block_count", TOKENS))
    writer.add_block_count(1)
    writer.add_token_list([IMAGE_MARKERS.get(token, token) for token in reader.fields[TOKENS].contents()])
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk.") or tensor.name.startswith("blk.0."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _finish(writer)


def trained(source: Path, path: Path, layers: int, window: int | None = None) -> None:
    """The first layers of a Llama. With a `window`, every other one sees only that many tokens."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, "granite_swa" if window else "llama")
    _copy_fields(reader, writer, "tokenizer.")
    for name, field in reader.fields.items():
        if name.startswith("llama.") and name != "llama.block_count":
            writer.add_key_value(writer.arch + name.removeprefix("llama"), field.contents(), *field.types)
    writer.add_block_count(layers)
    for tensor in reader.tensors:
        kind, _, rest = tensor.name.partition(".")
        if kind != "blk" or int(rest.partition(".")[0]) < layers:
            # With quantized weights the server rounds activations to 8 bits, which magnifies the least noise.
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            writer.add_tensor(tensor.name, values.astype(np.float16) if kind == "token_embd" else values)
    if window:
        _add_windows(writer, window, layers, heads=reader.fields["llama.attention.head_count"].contents())
    _finish(writer)


def _add_windows(writer: gguf.GGUFWriter, window: int, layers: int, heads: int) -> None:
    """The weights were trained to rest attention on the first token. A layer that can't see it gets a sink instead."""
    has_window = [layer % 2 == 0 for layer in range(layers)]
    writer.add_sliding_window(window)
    writer.add_array(f"{writer.arch}.attention.sliding_window_pattern", has_window)
    writer.add_logit_scale(1.0)
    for layer, needs_sink in enumerate(has_window):
        writer.add_tensor(f"blk.{layer}.attn_sinks.weight", np.full(heads, 3 if needs_sink else -30, np.float32))


def altered(source: Path, path: Path) -> None:
    """A model of the same size and layout, whose tokens leave another state."""
    reader = gguf.GGUFReader(shutil.copy(source, path), "r+")
    norm = next(tensor for tensor in reader.tensors if tensor.name == "blk.0.attn_norm.weight")
    norm.data[:] *= 2
    reader.data.flush()


def llama(source: Path, path: Path, geometry: Geometry = TINY) -> None:
    writer, layer = _attention_model(source, path, "llama", geometry)
    writer.add_rope_dimension_count(geometry.head)
    _add_language_model(writer, geometry, [layer] * geometry.layers)
    _finish(writer)


def long_rope(source: Path, path: Path, original_context: int) -> None:
    """A Llama that scales its positions otherwise when it is given more than its original context."""
    writer, layer = _attention_model(source, path, "llama", TINY)
    writer.add_rope_dimension_count(HEAD)
    writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
    writer.add_rope_scaling_orig_ctx_len(original_context)
    writer.add_tensor("rope_factors_short.weight", np.full(HEAD // 2, 1, np.float32))
    writer.add_tensor("rope_factors_long.weight", np.full(HEAD // 2, 4, np.float32))
    _add_language_model(writer, TINY, [layer] * TINY.layers)
    _finish(writer)


def gemma3(source: Path, path: Path, window: int = 64) -> None:
    geometry = Geometry(layers=6)  # Five sliding layers, then one that sees everything.
    writer, layer = _attention_model(source, path, "gemma3", geometry)
    writer.add_sliding_window(window)
    layer |= {f"{norm}.weight": (WIDTH,) for norm in ("post_attention_norm", "post_ffw_norm")}
    layer |= {f"attn_{part}_norm.weight": (HEAD,) for part in "qk"}
    _add_language_model(writer, geometry, [layer] * geometry.layers)
    _finish(writer)


def qwen35(source: Path, path: Path, geometry: Geometry = TINY_HYBRID) -> None:
    """Three recurrent layers for each one of attention. A recurrent one keeps `value_heads * state**2` floats."""
    kernel = 4
    width = geometry.width
    inner = geometry.state * geometry.value_heads
    convolved = 2 * geometry.key_heads * geometry.state + inner
    writer, attention = _attention_model(source, path, "qwen35", geometry)
    writer.add_rope_dimension_count(HEAD // 2)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_uint32("qwen35.full_attention_interval", 4)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(geometry.state)
    writer.add_ssm_time_step_rank(geometry.value_heads)
    writer.add_ssm_group_count(geometry.key_heads)
    attention["post_attention_norm.weight"] = attention.pop("ffn_norm.weight")
    recurrent = {name: shape for name, shape in attention.items() if "norm" in name or name.startswith("ffn")}
    shapes: Shapes = {"attn_qkv": (convolved, width), "attn_gate": (inner, width), "ssm_conv1d": (convolved, kernel)}
    shapes |= {"ssm_norm": (geometry.state,), "ssm_out": (width, inner)}
    shapes |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (geometry.value_heads, width))
    recurrent |= {f"{name}.weight": shape for name, shape in shapes.items()}
    recurrent["ssm_dt.bias"] = (geometry.value_heads,)
    attention |= {f"attn_{part}_norm.weight": (geometry.head,) for part in "qk"}
    attention["attn_q.weight"] = (2 * geometry.heads * geometry.head, width)
    layers = [recurrent, recurrent, recurrent, attention] * (geometry.layers // 4)
    _add_language_model(writer, geometry, layers)
    for index, layer in enumerate(layers):
        if layer is recurrent:  # The state fades slowly, so that a wrong one still shows many tokens later.
            writer.add_tensor(f"blk.{index}.ssm_a", np.full(geometry.value_heads, -0.01, np.float32))
    _finish(writer)


def mamba(source: Path, path: Path) -> None:
    layers, inner, kernel, state, rank = 2, 2 * WIDTH, 4, 16, 4
    geometry = Geometry(layers=layers)
    writer = _language_model(source, path, "mamba", geometry)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer: Shapes = {
        "attn_norm.weight": (WIDTH,),
        "ssm_in.weight": (2 * inner, WIDTH),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_d": (inner,),
        "ssm_out.weight": (WIDTH, inner),
    }
    _add_language_model(writer, geometry, [layer] * layers)
    for index in range(layers):  # Negative, so that the state decays and stays finite.
        writer.add_tensor(f"blk.{index}.ssm_a", np.full((inner, state), -0.05, np.float32))
    _finish(writer)


def projector(path: Path, longest_edge: int = 64, width: int = SMOLLM2_WIDTH) -> None:
    image, patch, scale, inner = 64, 16, 2, 128  # Four tokens a tile.
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_image_size(image)
    writer.add_vision_preproc_image_size(longest_edge)
    writer.add_vision_patch_size(patch)
    writer.add_vision_projector_scale_factor(scale)
    writer.add_vision_projection_dim(width)
    writer.add_vision_embedding_length(WIDTH)
    writer.add_vision_feed_forward_length(inner)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    biased: Shapes = {f"v.blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")} | {
        "v.patch_embd": (WIDTH, 3, patch, patch),
        "v.blk.0.ln1": (WIDTH,),
        "v.blk.0.ln2": (WIDTH,),
        "v.blk.0.ffn_up": (inner, WIDTH),
        "v.blk.0.ffn_down": (WIDTH, inner),
        "v.post_ln": (WIDTH,),
    }
    shapes: Shapes = {
        "v.position_embd.weight": ((image // patch) ** 2, WIDTH),
        "mm.model.fc.weight": (width, WIDTH * scale**2),
    }
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    _add_random(writer, shapes)
    _finish(writer)


def adapter(path: Path, seed: int) -> Path:
    """A LoRA adapter for the first layer's values."""
    writer, random, rank = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed), 4
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for half, shape in {"a": (rank, SMOLLM2_WIDTH), "b": (SMOLLM2_WIDTH // 3, rank)}.items():
        writer.add_tensor(
            f"blk.0.attn_v.weight.lora_{half}", random.normal(0, 0.3 * (1 + seed), shape).astype(np.float32)
        )
    _finish(writer)
    return path


def _language_model(source: Path, path: Path, architecture: str, geometry: Geometry) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    _copy_fields(gguf.GGUFReader(source), writer, "tokenizer.")
    writer.add_context_length(geometry.context)
    writer.add_embedding_length(geometry.width)
    writer.add_block_count(geometry.layers)
    writer.add_layer_norm_rms_eps(1e-6)
    return writer


def _attention_model(source: Path, path: Path, architecture: str, geometry: Geometry) -> tuple[gguf.GGUFWriter, Shapes]:
    """Also returns the shapes of a plain layer."""
    writer = _language_model(source, path, architecture, geometry)
    writer.add_feed_forward_length(geometry.inner)
    writer.add_head_count(geometry.heads)
    writer.add_head_count_kv(geometry.kv_heads)
    writer.add_key_length(geometry.head)
    writer.add_value_length(geometry.head)
    writer.add_rope_freq_base(1e6)
    width = geometry.width
    inner = geometry.inner
    queries = geometry.heads * geometry.head
    keys = geometry.kv_heads * geometry.head
    shapes: Shapes = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
    }
    shapes |= {"attn_output": (width, queries), "ffn_norm": (width,), "ffn_gate": (inner, width)}
    shapes |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
    return writer, {f"{name}.weight": shape for name, shape in shapes.items()}


def _add_language_model(writer: gguf.GGUFWriter, geometry: Geometry, layers: Sequence[Shapes]) -> None:
    table = (SMOLLM2_VOCABULARY, geometry.width)
    shapes: Shapes = {"token_embd.weight": table, "output.weight": table, "output_norm.weight": (geometry.width,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    if geometry.writes_words:
        _add_word_output(writer, shapes.pop("output.weight"))
    _add_random(writer, shapes)


def _add_word_output(writer: gguf.GGUFWriter, shape: tuple[int, ...]) -> None:
    """Only whole words can be sampled, so that a reply is tokenized as it was written, as a trained model's is."""
    tokens = writer.kv_data[0][TOKENS].value
    is_word = np.array([token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha() for token in tokens])
    rows = np.random.default_rng(1).standard_normal(shape, np.float32)
    writer.add_tensor("output.weight", (0.1 * rows * is_word[:, None]).astype(np.float16))


def _add_random(writer: gguf.GGUFWriter, shapes: Shapes) -> None:
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if math.prod(shape) >= LARGE_TENSOR:
            writer.add_tensor(name, _large_tensor(shape), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
            continue
        is_scale = len(shape) == 1 and name.endswith(".weight")
        writer.add_tensor(name, random.normal(float(is_scale), 0.1, shape).astype(np.float32))


@functools.cache
def _large_tensor(shape: tuple[int, ...]) -> NDArray[Any]:
    """Layers repeat it, so a model of gigabytes is written in seconds."""
    values = np.random.default_rng(0).standard_normal(shape, np.float32) / math.sqrt(shape[-1])
    return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)


def _copy_fields(
    reader: gguf.GGUFReader, writer: gguf.GGUFWriter, prefixes: str | tuple[str, ...], but: Sequence[str] = ()
) -> None:
    for name, field in reader.fields.items():
        if name.startswith(prefixes) and name not in but:
            writer.add_key_value(name, field.contents(), *field.types)


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
