"""A GGUF file's scalar metadata.

The `gguf` package would import numpy and parse the whole vocabulary, which costs seconds at every start.
"""

import mmap
import struct
from pathlib import Path
from typing import Any

from warmslot.errors import SetupError

_STRING, _ARRAY = 8, 9
_SCALARS = {kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_U32, _U64 = _SCALARS[4], _SCALARS[10]
_COUNT_OFFSET = 16


def read_metadata(path: Path) -> dict[str, Any]:
    """Every key but those that hold arrays."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            reader = _Reader(data)
            pairs = [(reader.text(), reader.value()) for _ in range(reader.scalar(_U64))]
    except (OSError, ValueError, KeyError, OverflowError, struct.error):
        raise SetupError(f"{path} is damaged: its GGUF header can't be read. Download it again.") from None
    return {key: value for key, value in pairs if value is not None}


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = _COUNT_OFFSET

    def scalar(self, form: struct.Struct) -> Any:
        (value,) = form.unpack_from(self._data, self._offset)
        self._offset += form.size
        return value

    def text(self) -> str:
        length = self.scalar(_U64)
        start, self._offset = self._offset, self._offset + length
        if self._offset > len(self._data):
            raise ValueError("the file ends inside a string")
        return self._data[start : self._offset].decode(errors="replace")

    def value(self) -> Any:
        kind = self.scalar(_U32)
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.scalar(_SCALARS[kind])
        kind, count = self.scalar(_U32), self.scalar(_U64)
        if kind == _STRING:
            for _ in range(count):
                self._offset += _U64.size + _U64.unpack_from(self._data, self._offset)[0]
        else:
            self._offset += count * _SCALARS[kind].size
        return None
