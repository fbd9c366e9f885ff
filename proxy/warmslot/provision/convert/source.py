"""Reading a repository's configuration, tokenizer and weights. None of its code is ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from transformers import AutoConfig, PreTrainedConfig, TokenizersBackend

from warmslot.errors import SetupError
from warmslot.provision.convert.tensors import Floats, Tensor
from warmslot.provision.hub import Repository

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_FLOAT_TYPES = {name: gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "BF16")}


class UnconvertibleError(Exception):
    """Why a correct GGUF can't be made, as a clause about the repository."""


class Source:
    """Each part is downloaded when first asked for, so that a refusal comes before the weights do."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        if not {_WEIGHTS, _WEIGHTS_INDEX} & set(repository.files):
            raise UnconvertibleError(f"it has no {_WEIGHTS}")

    def architecture(self) -> str:
        with _reading("config.json"):
            settings = self._json("config.json")
            return str((settings.get("architectures") or [settings.get("model_type", "unnamed")])[0])

    def config(self) -> PreTrainedConfig:
        with _reading("config.json"):
            folder = self._download("config.json").parent
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            return config

    def tokenizer(self) -> TokenizersBackend:
        folder = self._download("tokenizer.json").parent
        for file in self._repository.files:
            if any(fnmatch(file, pattern) for pattern in _TOKENIZER_FILES):
                self._download(file)
        # Not AutoTokenizer: its classes replace the splitting rules of tokenizer.json with their own.
        with _reading("tokenizer"):
            tokenizer: TokenizersBackend = TokenizersBackend.from_pretrained(folder)
            return tokenizer

    def preprocessing(self) -> Any:
        with _reading("preprocessor_config.json"):
            return self._json("preprocessor_config.json")

    def stop_tokens(self) -> list[int]:
        name = "generation_config.json" if "generation_config.json" in self._repository.files else "config.json"
        with _reading(name):
            ids = self._json(name).get("eos_token_id")
        return [ids] if isinstance(ids, int) else list(ids or [])

    def weights(self) -> dict[str, Tensor]:
        with _reading("weights"):
            shards = [_WEIGHTS]
            if _WEIGHTS not in self._repository.files:
                shards = sorted(set(self._json(_WEIGHTS_INDEX)["weight_map"].values()))
            return {
                name: _tensor(name, stored)
                for shard in shards
                for name, stored in SafetensorsLocal(self._download(shard)).tensors.items()
            }

    def _json(self, file: str) -> Any:
        return json.loads(self._download(file).read_bytes())

    def _download(self, file: str) -> Path:
        if file not in self._repository.files:
            raise UnconvertibleError(f"it has no {file}")
        return self._repository.download(file)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (UnconvertibleError, SetupError):
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UnconvertibleError(f"its {what} cannot be read ({error})") from None


def _tensor(name: str, stored: LocalTensor) -> Tensor:
    if stored.dtype not in _FLOAT_TYPES:
        raise UnconvertibleError(f"its tensor {name} is stored as {stored.dtype}")
    where = stored.data_range
    if where.offset + where.size > where.filename.stat().st_size:
        raise UnconvertibleError(f"its {where.filename.name} is cut short")
    return Tensor(stored.shape, partial(_load, stored))


def _load(stored: LocalTensor) -> Floats:
    values = gguf.dequantize(np.asarray(stored.mmap_bytes()), _FLOAT_TYPES[stored.dtype])
    return values.reshape(stored.shape)
