"""A model that llama-server takes for a decision model. Its answers mean nothing."""

import gguf

from benchmarks.support import models
from benchmarks.support.model_builders import _copy_fields, _finish


def write_decision_model(path):
    reader, writer = gguf.GGUFReader(models.one_layer_model()), gguf.GGUFWriter(path, "llama")
    _copy_fields(reader, writer, ("llama.", "tokenizer."))
    writer.add_string("llama.decision.type", "openjev")
    writer.add_string("tokenizer.chat_template.systemone", "{{ state }} {{ instructions }} Answer:")
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _finish(writer)
    return path
