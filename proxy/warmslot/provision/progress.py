"""Showing how far the work on a large file has got."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console
from rich.filesize import decimal

log = logging.getLogger(__name__)

LINE_SECONDS = 15


@contextmanager
def shown(label: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and elsewhere a line of the log now and then. Gives a function that takes the bytes done."""
    show = _bar if sys.stderr.isatty() else _lines
    with show(label, done, total) as update:
        yield update


@contextmanager
def _bar(label: str, done: int, total: int) -> Iterator[Callable[[int], None]]:
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(label, completed=done, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def _lines(label: str, _done: int, total: int) -> Iterator[Callable[[int], None]]:
    told = time.monotonic()

    def update(done: int) -> None:
        nonlocal told
        if time.monotonic() - told >= LINE_SECONDS:
            told = time.monotonic()
            log.info("%s: %d%% of %s", label, 100 * done // total, decimal(total))

    yield update
