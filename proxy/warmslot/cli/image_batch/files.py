"""Finding and reading the images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from warmslot.errors import RequestError, SetupError

MAX_BYTES = 256 * 1024**2
"""Far above any limit of a server's. It only keeps a stray video out of memory."""
SUFFIXES = {
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg",
    ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip


def find(paths: Iterable[Path]) -> list[Path]:
    """Each once, by its absolute path. A file that is named is taken whatever it is called."""
    found = [file.absolute() for path in paths for file in (_within(path) if path.is_dir() else [path])]
    if not any(file.exists() for file in found):
        raise SetupError(f"{found[0]} does not exist." if found else "There are no images there.")
    return list(dict.fromkeys(found))


def read(file: Path) -> bytes:
    try:
        if file.exists() and not file.is_file():
            raise RequestError("It is not a regular file.", code="unreadable")
        if file.stat().st_size > MAX_BYTES:
            raise RequestError(f"It is larger than {MAX_BYTES >> 20} MB.", code="image_too_large")
        return file.read_bytes()
    except OSError as error:
        raise RequestError(f"It can't be read: {error.strerror}.", code="unreadable") from None


def _within(folder: Path) -> Iterator[Path]:
    """A folder that can't be listed is given too, so that it is reported."""
    closed: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=closed.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.suffix.lower() in SUFFIXES)
    yield from (Path(error.filename) for error in closed)
