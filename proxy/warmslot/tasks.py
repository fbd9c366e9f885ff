"""Work that goes on in the background."""

import asyncio
import contextlib
import logging
import threading
import time
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

SLICE_SECONDS = 0.01
LONG_STEP_SECONDS = 0.03
_slices: dict[asyncio.AbstractEventLoop, float] = {}
"""When `give_way` was first called in a loop's present round."""
_computing = ThreadPoolExecutor(1, "computing")


class Tasks:
    """Holds tasks until they end, and logs those that fail."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    async def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._running:
                    await asyncio.wait(self._running)

    async def cancel(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)


class Interrupter:
    """Ends blocks of other tasks from outside, and leaves those tasks running."""

    def __init__(self) -> None:
        self._open: dict[asyncio.Timeout, Callable[[], Exception] | None] = {}

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout(None)
        self._open[timeout] = None
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            if error := self._open[timeout]:
                raise error() from None
        finally:
            del self._open[timeout]

    def interrupt(self, error: Callable[[], Exception] | None = None) -> None:
        """Each open scope raises an `error`. With none, it just ends."""
        for timeout in self._open:
            if not timeout.expired():
                self._open[timeout] = error
                timeout.reschedule(0)


async def until(condition: Callable[[], bool]) -> None:
    """Polls, for rare waits that are not worth an event on a request's way."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def nap(seconds: float) -> float:
    """Sleep, and return the time that has passed, less any long stretch in which this process did not run.

    A container may be paused, or a machine suspended. The servers were then stopped too, through no fault of theirs.
    """
    started = time.monotonic()
    await asyncio.sleep(seconds)
    return min(time.monotonic() - started, 2 * seconds)


async def give_way() -> None:
    """Call this between steps of work. Once all tasks together have had a slice of time, sockets get their turn."""
    loop = asyncio.get_running_loop()
    while loop in _slices and (spent := time.monotonic() - _slices[loop]) > SLICE_SECONDS:  # noqa: ASYNC110
        # Answering a socket takes the loop several rounds. After a long step, it gets them all.
        await asyncio.sleep(0.002 if spent > LONG_STEP_SECONDS else 0)
    if loop not in _slices:
        _slices[loop] = time.monotonic()
        loop.call_soon(_slices.pop, loop)


@types.coroutine
def rest_of(steps: Generator[Any, None, T], waited: object) -> Generator[Any, None, T]:
    """Go on with the `steps` of an awaitable, of which the first was taken by hand, and gave `waited`."""
    try:
        while True:
            try:
                yield waited
            except BaseException as error:
                waited = steps.throw(error)
            else:
                waited = next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


async def compute(work: Callable[..., T], *arguments: object) -> T:
    """For long work in Python. There is one thread for it, so the event loop gets every other turn with the GIL."""
    return await asyncio.get_running_loop().run_in_executor(_computing, work, *arguments)


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for work such as a download, which must not hold up Ctrl-C."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
