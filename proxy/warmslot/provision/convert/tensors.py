"""Writing weights to a GGUF file, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

Floats = NDArray[np.float32]

FILE_TYPES = {
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
    "F16": LlamaFileType.MOSTLY_F16,
    "BF16": LlamaFileType.MOSTLY_BF16,
    "F32": LlamaFileType.ALL_F32,
}


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    load: Callable[[], Floats]
    keeps_f32: bool = False


def write(writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor], quant: str, path: Path) -> None:
    """Write the metadata that `writer` holds, and then `tensors`, to `path`."""
    writer.add_file_type(FILE_TYPES[quant])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    types = {name: _stored_type(tensor, GGMLQuantizationType[quant]) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, types[name]))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=types[name])

    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in track(tensors.items(), "Converting", console=Console(stderr=True)):
            writer.write_tensor_data(gguf.quantize(tensor.load(), types[name]))


def _stored_type(tensor: Tensor, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    # llama.cpp computes norms and biases in F32, and quantizes only rows made of whole blocks.
    if len(tensor.shape) == 1 or tensor.keeps_f32:
        return GGMLQuantizationType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return GGMLQuantizationType.F16 if tensor.shape[-1] % block else wanted
