"""Making files so that neither a crash nor a second process can spoil them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from warmslot.checksums import with_checksum

log = logging.getLogger(__name__)


@contextmanager
def exclusive(target: Path) -> Iterator[None]:
    """Keep other processes from making `target`. The lock ends with its holder, however that ends."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process that is preparing %s", target)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Give a scratch path that becomes `target` if the block succeeds. Use it under `exclusive`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # A fixed name, so that the next attempt overwrites what a killed one left.
    scratch = target.with_name(f"{target.name}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_record(target: Path, value: object) -> None:
    """As JSON with a checksum, which `checksums.verified` reads."""
    with staged(target) as scratch:
        scratch.write_bytes(with_checksum(value))
