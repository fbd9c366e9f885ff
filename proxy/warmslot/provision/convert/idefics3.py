"""The Idefics3 architecture, which SmolVLM has: a Llama, and a SigLIP encoder that becomes its projector."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gguf
from transformers import PreTrainedConfig

from warmslot.provision.convert.source import UnconvertibleError
from warmslot.provision.convert.tensors import Tensor

ARCHITECTURE = "Idefics3ForConditionalGeneration"
_TEXT = "model.text_model."
_VISION = "model.vision_model."
_CONNECTOR = "model.connector."


def language_config(config: PreTrainedConfig) -> PreTrainedConfig:
    text: PreTrainedConfig = config.text_config
    if text.model_type != "llama":
        raise UnconvertibleError(f"its language model is {text.model_type}, not llama")
    if getattr(config, "quantization_config", None):
        raise UnconvertibleError("its weights are already quantized for another runtime")
    text.tie_word_embeddings = config.tie_word_embeddings
    return text


def language_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that they have in a plain Llama."""
    kept = (name for name in weights if not name.startswith((_VISION, _CONNECTOR)))
    return {name.replace(_TEXT, "model."): weights[name] for name in kept}


def describe(
    writer: gguf.GGUFWriter, config: PreTrainedConfig, preprocessing: Mapping[str, Any], *, tiled: bool
) -> None:
    """A tiled projector enlarges every image and encodes it in pieces too: 17 times the work for SmolVLM."""
    vision = config.vision_config
    if vision.hidden_act != "gelu_pytorch_tanh":
        raise UnconvertibleError(f"its vision encoder's activation is {vision.hidden_act}, not gelu_pytorch_tanh")
    try:
        mean = preprocessing["image_mean"]
        deviation = preprocessing["image_std"]
        longest_edge = preprocessing["size"]["longest_edge"]
    except (KeyError, TypeError):
        raise UnconvertibleError("its preprocessor_config.json lacks image_mean, image_std or size") from None

    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_image_size(vision.image_size)
    if tiled:
        writer.add_vision_preproc_image_size(longest_edge)
    writer.add_vision_image_mean(mean)
    writer.add_vision_image_std(deviation)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_block_count(vision.num_hidden_layers)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_head_count(vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    writer.add_vision_use_gelu(True)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_projection_dim(config.text_config.hidden_size)


def arrange(weights: Mapping[str, Tensor], config: PreTrainedConfig) -> dict[str, Tensor]:
    """The projector's tensors under their GGUF names."""
    shapes = dict(_expected_shapes(config))
    for name in weights.keys() - shapes.keys():
        if name.startswith((_VISION, _CONNECTOR)):
            raise UnconvertibleError(f"it has a tensor that an Idefics3 does not, {name}")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.vision_config.num_hidden_layers)
    arranged = {}
    for name, shape in shapes.items():
        tensor = weights.get(name)
        if tensor is None or tensor.shape != shape:
            raise UnconvertibleError(f"it has no tensor {name} of shape {shape}")
        stem, _, kind = name.rpartition(".")
        # llama.cpp can neither convolve with quantized weights nor add them.
        arranged[f"{names[stem]}.{kind}"] = replace(tensor, keeps_f32=".embeddings." in name)
    return arranged


def _expected_shapes(config: PreTrainedConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    vision = config.vision_config
    width = vision.hidden_size
    inner = vision.intermediate_size
    patch = vision.patch_size
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    biased = {"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)} | {
        f"encoder.layers.{number}.{name}": shape
        for number in range(vision.num_hidden_layers)
        for name, shape in layer.items()
    }
    for name, shape in biased.items():
        yield f"{_VISION}{name}.weight", shape
        yield f"{_VISION}{name}.bias", shape[:1]
    yield f"{_VISION}embeddings.position_embedding.weight", ((vision.image_size // patch) ** 2, width)
    projection = (config.text_config.hidden_size, width * config.scale_factor**2)
    yield f"{_CONNECTOR}modality_projection.proj.weight", projection
