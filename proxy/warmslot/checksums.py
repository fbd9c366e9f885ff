"""Small JSON files that carry their own checksum, so that a damaged or half-written one reads as missing."""

import contextlib
from pathlib import Path
from typing import Any

import orjson
import xxhash


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(orjson.dumps(parts))


def with_checksum(value: Any) -> bytes:
    return orjson.dumps({"checksum": digest(value), "value": value})


def verified(data: bytes) -> Any:
    """What `with_checksum` was given. Raises ValueError for anything else."""
    match orjson.loads(data):
        case {"checksum": checksum, "value": value} if checksum == digest(value):
            return value
    raise ValueError("its checksum is missing or wrong")


class CacheFile:
    """It holds what can be worked out again, so no failure to read or write it is an error. With no path, nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self) -> Any:
        try:
            return verified(self._path.read_bytes()) if self._path else None
        except (OSError, ValueError):
            return None

    def write(self, value: Any) -> None:
        try:
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(with_checksum(value))
        except OSError:
            self.remove()

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            if self._path:
                self._path.unlink()
