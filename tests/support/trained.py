"""Models made of SmolLM2's first layers. Trained weights show a wrong state, where random ones may hide it."""

import shutil

import gguf
import numpy as np

from tests.support import model_builders, models

WINDOW = 128


def plain(layers):
    return models._built(f"trained-{layers}.gguf", lambda path: _write(path, "llama", layers))


def sliding(layers):
    """Every other layer sees only the last `WINDOW` tokens."""
    return models._built(f"trained-sliding-{layers}.gguf", lambda path: _write(path, "granite_swa", layers))


def write_altered(source, path):
    """A file of the same size and layout, whose tokens leave another state."""
    reader = gguf.GGUFReader(shutil.copy(source, path), "r+")
    norm = next(tensor for tensor in reader.tensors if tensor.name == "blk.0.attn_norm.weight")
    norm.data[:] *= 2
    reader.data.flush()


def _write(path, architecture, layers):
    reader = gguf.GGUFReader(models.full_model())
    writer = gguf.GGUFWriter(path, architecture)
    model_builders._copy_fields(reader, writer, "tokenizer.")
    for name, field in reader.fields.items():
        if name.startswith("llama.") and name != "llama.block_count":
            writer.add_key_value(architecture + name.removeprefix("llama"), field.contents(), *field.types)
    writer.add_block_count(layers)
    for tensor in reader.tensors:
        kind, _, rest = tensor.name.partition(".")
        if kind != "blk" or int(rest.partition(".")[0]) < layers:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    if architecture != "llama":
        _add_windows(writer, layers, heads=reader.fields["llama.attention.head_count"].contents())
    model_builders._finish(writer)


def _add_windows(writer, layers, heads):
    """The weights were trained to rest attention on the first token. A layer that can't see it gets a sink instead."""
    has_window = [layer % 2 == 0 for layer in range(layers)]
    writer.add_sliding_window(WINDOW)
    writer.add_array(f"{writer.arch}.attention.sliding_window_pattern", has_window)
    writer.add_logit_scale(1.0)
    for layer, needs_sink in enumerate(has_window):
        writer.add_tensor(f"blk.{layer}.attn_sinks.weight", np.full(heads, 3 if needs_sink else -30, np.float32))
