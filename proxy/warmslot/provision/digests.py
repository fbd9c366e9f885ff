"""A digest of all of a file's bytes, worked out once for each version of the file: format 1."""

import functools
import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

import xxhash

from warmslot.checksums import CacheFile, of_file

FOLDER = "digests"
FORMAT = 1

Version: TypeAlias = tuple[int, int, int, int]

_reading: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


def version_of(path: Path) -> Version | None:
    """A copy can keep a file's size and date, but no program can keep both its inode and its time of last change."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def content_digest(path: Path, version: Version, state: Path | None) -> str:
    """Blocks, for as long as reading the file takes. Raises OSError if the file is no longer that version."""
    with _reading[path]:
        return _remembered(path, version, state)


@functools.lru_cache(1024)
def _remembered(path: Path, version: Version, state: Path | None) -> str:
    name = xxhash.xxh3_128_hexdigest(os.fsencode(path))
    record = CacheFile(state and state / FOLDER / f"v{FORMAT}" / f"{name}.json")
    known = record.read()
    if known and known["version"] == str(version):
        return str(known["digest"])
    digest = of_file(path)
    if version_of(path) != version:
        raise OSError(f"{path} has changed")
    record.write({"version": str(version), "digest": digest})
    return digest
