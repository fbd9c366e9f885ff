"""The checksums of every stored format. Users' files hold them, so none of these functions may change its result."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import orjson
import xxhash


def digest(*parts: object) -> str:
    """Of JSON values."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(parts))


def of_bytes(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def of_reference(reference: str) -> str:
    """Of a model's absolute path or `hf:` name. A client that knows it can tell the model, and others learn no path."""
    return hashlib.sha256(os.fsencode(os.path.normpath(reference))).hexdigest()[:32]


def hasher() -> xxhash.xxh3_128:
    """For bytes that come in pieces. Its `hexdigest` is what `of_file` gives for them."""
    return xxhash.xxh3_128()


def of_file(path: Path) -> str:
    """Blocks, and raises OSError."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def of_row(columns: tuple[object, ...], blob: bytes = b"") -> bytes:
    """Of a database's row. Give it the row's key too, so that no damage can hand a value to another owner."""
    checksum = xxhash.xxh3_64(ascii(columns).encode())
    checksum.update(blob)
    return checksum.digest()


def with_checksum(value: Any) -> bytes:
    """JSON that carries its own checksum, so that a damaged or half-written file is not believed."""
    return orjson.dumps({"checksum": digest(value), "value": value})


def verified(data: bytes) -> Any:
    """What `with_checksum` was given. Raises ValueError for anything else."""
    match orjson.loads(data):
        case {"checksum": checksum, "value": value} if checksum == digest(value):
            return value
    raise ValueError("its checksum is missing or wrong")


class CacheFile:
    """A small value that can be worked out again, so a failed read or write is no error. It may have no path."""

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
