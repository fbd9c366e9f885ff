"""An event loop that runs only while a test waits for it."""

import asyncio
import atexit
import contextlib
import contextvars
import logging
import shutil
import tempfile
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class OwnLoop:
    """It has a temporary folder. Once its owner is gone, it is closed when another loop is made, or at exit.

    A finalizer would run inside whatever the collector interrupts, which may hold a lock that closing needs.
    """

    def __init__(self, owner: object, context: contextvars.Context) -> None:
        for unused in [loop for loop, reference in _owners.items() if not reference()]:
            unused.close()
        _owners[self] = weakref.ref(owner)
        self.folder = Path(tempfile.mkdtemp(prefix="warmslot-"))
        self.held = contextlib.AsyncExitStack()
        """It is closed first. Then the tasks that are left are cancelled."""
        self._loop = asyncio.new_event_loop()
        self._context = context

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """A plain call, under another event loop too."""
        if self._loop.is_closed():
            work.close()
            raise RuntimeError("The harness has been closed.")
        task = self._loop.create_task(work, context=self._context)
        if not _has_running_loop():
            return self._loop.run_until_complete(task)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, task).result()

    def close(self) -> None:
        if not _owners.pop(self, None):
            return
        try:
            self.run(self.held.aclose())
        finally:
            self.run(_end_other_tasks())
            self._loop.close()
            shutil.rmtree(self.folder, ignore_errors=True)


_owners: dict[OwnLoop, weakref.ref[object]] = {}


@atexit.register
def _close_all() -> None:
    """At exit no thread can start, so background work that is due fails. Its errors are not logged."""
    disabled = logging.root.manager.disable
    logging.disable()
    for loop in list(_owners):
        with contextlib.suppress(RuntimeError):
            loop.close()
    logging.disable(disabled)


async def _end_other_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
