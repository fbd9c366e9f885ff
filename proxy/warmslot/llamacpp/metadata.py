"""A GGUF file's header.

The `gguf` package would import numpy and parse the whole vocabulary, which costs seconds at every start.
"""

import itertools
import math
import mmap
import struct
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cachetools

from warmslot.errors import SetupError

_STRING = 8
_ARRAY = 9
_SCALARS = {kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_U32 = _SCALARS[4]
_U64 = _SCALARS[10]
_TOKENS = "tokenizer.ggml.tokens"
_TOKEN_TYPES = "tokenizer.ggml.token_type"
_SPECIAL_TYPES = (2, 3, 4)
"""Unknown, control and user-defined."""
_BYTE_TYPE = 6
_COUNTS_OFFSET = 8
_MAX_DIMENSIONS = 4
_CLASSIFIER = frozenset({"cls.weight", "cls.output.weight"})
_LONG_ROPE = "rope_factors_long.weight"
_FLOAT_BYTES = {0: 4, 1: 2, 30: 2}
"""By tensor type. The others are quantized, and take more than a bit for each value."""

_headers: cachetools.LRUCache[tuple[int, ...], "Header"] = cachetools.LRUCache(4096)
_lock = threading.Lock()


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Every key but those that hold arrays."""

    least_size: int | None
    """Of a file that has all its tensors. None if the reading stopped at the vocabulary."""

    has_classifier: bool = False

    has_long_rope: bool = False
    """Whether it has a second set of RoPE factors, for a context longer than its original one."""


def read_metadata(path: Path) -> dict[str, Any]:
    return dict(read_header(path).metadata)


def read_header(path: Path, *, is_thorough: bool = True) -> Header:
    """The keys that describe a model come before its vocabulary, and are quick to read."""
    try:
        status = path.stat()
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        with _lock:
            header = _headers.get(key)
        if not header or (is_thorough and header.least_size is None):
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header = _Reader(data).header(is_thorough=is_thorough)
            with _lock:
                _headers[key] = header
    except (OSError, ValueError, KeyError, OverflowError, struct.error):
        raise SetupError(f"{path} is damaged: its GGUF header can't be read. Download it again.") from None
    if status.st_size < (header.least_size or 0):
        raise SetupError(f"{path} is cut short. If its download has ended, download it again.")
    return header


def read_special_tokens(path: Path) -> frozenset[str]:
    """The tokens that are marked as special, or look so: the server treats some as such, whatever their mark."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            arrays = _Reader(data).arrays(_TOKENS, _TOKEN_TYPES)
    except (OSError, ValueError, KeyError, OverflowError, struct.error):
        return frozenset()  # The server will say what is wrong with the file.
    kinds = itertools.chain(arrays.get(_TOKEN_TYPES, ()), itertools.repeat(None))
    return frozenset(
        token
        for token, kind in zip(arrays.get(_TOKENS, ()), kinds, strict=False)
        if kind in _SPECIAL_TYPES or (token.startswith("<") and token.endswith(">") and kind != _BYTE_TYPE)
    )


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = _COUNTS_OFFSET

    def header(self, *, is_thorough: bool) -> Header:
        tensors = self.scalar(_U64)
        metadata = dict[str, Any]()
        for _ in range(self.scalar(_U64)):
            key = self.text()
            if key == _TOKENS and not is_thorough:
                return Header(metadata, None)
            value = self.value()
            if value is not None:
                metadata[key] = value
        ends = {self.text(): self.tensor_end() for _ in range(tensors)}
        return Header(
            metadata,
            least_size=self._offset + max(ends.values(), default=0),
            has_classifier=not _CLASSIFIER.isdisjoint(ends),
            has_long_rope=_LONG_ROPE in ends,
        )

    def arrays(self, *keys: str) -> dict[str, list[Any]]:
        self.scalar(_U64)
        found: dict[str, list[Any]] = {}
        for _ in range(self.scalar(_U64)):
            key = self.text()
            if key in keys:
                found[key] = self.array()
            else:
                self.value()
            if len(found) == len(keys):
                break
        return found

    def array(self) -> list[Any]:
        if self.scalar(_U32) != _ARRAY:
            raise ValueError("not an array")
        kind = self.scalar(_U32)
        count = self.scalar(_U64)
        return [self.text() if kind == _STRING else self.scalar(_SCALARS[kind]) for _ in range(count)]

    def tensor_end(self) -> int:
        dimensions = self.scalar(_U32)
        if dimensions > _MAX_DIMENSIONS:
            raise ValueError("not a tensor")
        values = math.prod(self.scalar(_U64) for _ in range(dimensions))
        width = _FLOAT_BYTES.get(self.scalar(_U32))
        start = self.scalar(_U64)
        return int(start + (values * width if width else values // 8))

    def scalar(self, form: struct.Struct) -> Any:
        (value,) = form.unpack_from(self._data, self._offset)
        self._offset += form.size
        return value

    def text(self) -> str:
        length = self.scalar(_U64)
        start = self._offset
        self._offset += length
        if self._offset > len(self._data):
            raise ValueError("the file ends inside a string")
        return self._data[start : self._offset].decode(errors="replace")

    def value(self) -> Any:
        kind = self.scalar(_U32)
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.scalar(_SCALARS[kind])
        kind = self.scalar(_U32)
        count = self.scalar(_U64)
        if kind == _STRING:
            for _ in range(count):
                self._offset += _U64.size + _U64.unpack_from(self._data, self._offset)[0]
        else:
            self._offset += count * _SCALARS[kind].size
        return None
