"""Two trained BERT models: as GGUF files, and as their publishers define them, computed with numpy."""

import json
import math
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from benchmarks.support import models
from tests.support import encoders

_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
# The error function by interpolation, which is good to 1e-7 and far quicker than calling it for each value.
_GRID = np.linspace(-5, 5, 20_001)
_ERF = np.array([math.erf(x) for x in _GRID])


class Original:
    def __init__(self, repository):
        self._name = repository.partition("/")[2]
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        self._folder = Path(snapshot_download(repository, allow_patterns=files))
        self._config = json.loads((self._folder / "config.json").read_text())
        self._tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._config["max_position_embeddings"], strategy="longest_first")

    @cached_property
    def _weights(self):
        weights = load_file(self._folder / "model.safetensors")
        return {name.removeprefix("bert."): one for name, one in weights.items() if "position_ids" not in name}

    def gguf(self):
        return models.built(f"{self._name}.gguf", self._convert)

    def embed(self, text):
        """The mean over the tokens, at unit length."""
        mean = self._encode(self._tokenizer.encode(text)).mean(axis=0)
        return mean / np.linalg.norm(mean)

    def score(self, query, document, *, token_types=True):
        """`token_types` is what tells the model where the document starts."""
        first = self._encode(self._tokenizer.encode(query, document), token_types)[0]
        return float(self._linear(np.tanh(self._linear(first, "pooler.dense")), "classifier")[0])

    def _encode(self, encoding, token_types=True):
        tables = {"word": encoding.ids, "position": range(len(encoding))}
        tables["token_type"] = [kind * token_types for kind in encoding.type_ids]
        x = sum(self._weights[f"embeddings.{name}_embeddings.weight"][list(rows)] for name, rows in tables.items())
        x = self._norm(x, "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = self._linear(self._attend(x, layer), f"{layer}.attention.output.dense")
            x = self._norm(x + attended, f"{layer}.attention.output")
            wide = self._linear(x, f"{layer}.intermediate.dense")
            wide *= (1 + np.interp(wide / math.sqrt(2), _GRID, _ERF)) / 2
            x = self._norm(x + self._linear(wide, f"{layer}.output.dense"), f"{layer}.output")
        return x

    def _attend(self, x, layer):
        shape = len(x), self._config["num_attention_heads"], -1
        queries, keys, values = (
            self._linear(x, f"{layer}.attention.self.{name}").reshape(shape).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[-1])
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return (shares / shares.sum(axis=-1, keepdims=True) @ values).swapaxes(0, 1).reshape(x.shape)

    def _linear(self, x, name):
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, x, name):
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt(x.var(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        return x * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]

    def _convert(self, path):
        """A reranker gets a classifier and no pooling type, and an embedding model the reverse."""
        config, is_reranker = self._config, "classifier.weight" in self._weights
        names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"]), {}
        for name, weights in self._weights.items():
            stem, _, kind = name.rpartition(".")
            if is_reranker or stem not in _HEAD:
                tensors[f"{_HEAD.get(stem) or names.get_name(stem)}.{kind}"] = weights
        vocabulary = self._tokenizer.get_vocab()
        encoders.write(
            path,
            sorted(vocabulary, key=vocabulary.get),
            tensors,
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            pooling=None if is_reranker else gguf.PoolingType.MEAN,
        )


def embedder():
    return Original("sentence-transformers/all-MiniLM-L6-v2")


def reranker():
    return Original("cross-encoder/ms-marco-MiniLM-L6-v2")
