"""Noticing that files have changed."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

POLL_SECONDS = 0.5


class Stamp(NamedTuple):
    inode: int
    size: int
    modified: int


Stamps: TypeAlias = dict[Path, Stamp | None]


def stamps_of(paths: Iterable[Path]) -> Stamps:
    """Polling follows editors that replace a file, and the links through which Kubernetes swaps one."""
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with contextlib.suppress(OSError):
            status = path.stat()
            stamps[path] = Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
    return stamps


async def until_saved(known: Stamps) -> None:
    """Returns once the files differ from `known` and have stopped changing, so that none is half written."""
    previous = known
    while (current := stamps_of(known)) == known or current != previous:
        previous = current
        await asyncio.sleep(POLL_SECONDS)
