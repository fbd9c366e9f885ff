"""An event loop whose time jumps, and threads that run on it. With a seed, all that happens is the same each time."""

import asyncio
import contextlib
import gc
import itertools
import selectors
import threading
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

START = 1000.0
EPOCH = 1.8e9
MAX_ROUNDS = 300_000


class StuckError(AssertionError):
    pass


class Clock(selectors.SelectSelector):
    """The loop's selector: where a real one would sleep, it moves the time on."""

    def __init__(self, random):
        super().__init__()
        self.now, self.rounds = START, 0
        self.slow_share = 0.0
        """Of the work in threads: the share that takes seconds, as a checksum of gigabytes does."""
        self.threads = 0
        self._random = random
        self._free_at = defaultdict(float)
        self._waiting = defaultdict(list)

    def select(self, timeout=None):
        self.rounds += 1
        if timeout is None or self.rounds == MAX_ROUNDS:
            raise StuckError("every task waits for another" if timeout is None else "the event loop spins")
        self.now += timeout
        return []

    def run(self, work, unordered=()):
        """`unordered` are classes that are kept in sets. They get hashes that don't depend on their addresses."""

        class Task(asyncio.Task):
            pass

        serials = {}

        def serial(one):
            return (serials.get(id(one)) or serials.setdefault(id(one), (len(serials), one)))[0]

        def token(size=32):
            return f"{next(tokens):0{2 * size}x}"

        def thread(target, **_):
            return SimpleNamespace(start=lambda: self._submit(None, target))

        tokens, loop = itertools.count(), asyncio.SelectorEventLoop(self)
        loop.set_task_factory(lambda loop, work, **options: Task(work, loop=loop, **options))
        with contextlib.closing(loop), contextlib.ExitStack() as stack:
            for patch in (
                mock.patch.multiple(time, monotonic=self._time, perf_counter=self._time, time=self._wall_time),
                mock.patch.multiple("secrets", token_hex=token, token_urlsafe=token),
                mock.patch.object(ThreadPoolExecutor, "submit", lambda *arguments: self._submit(*arguments)),
                mock.patch.object(threading, "Thread", thread),
                *(mock.patch.object(one, "__hash__", serial) for one in (Task, *unordered)),
            ):
                stack.enter_context(patch)
            gc.disable()  # Collecting an asynchronous generator starts a task.
            stack.callback(gc.enable)
            stack.callback(_cancel_the_rest, loop)
            return loop.run_until_complete(work)

    def announce(self, moment):
        """Races lie in short moments, which a fault at a random time would seldom hit."""
        for waiter in self._waiting.pop(moment, ()):
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, moment, seconds):
        self._waiting[moment].append(waiter := asyncio.get_running_loop().create_future())
        await asyncio.wait([waiter], timeout=seconds)

    def _time(self):
        return self.now

    def _wall_time(self):
        return EPOCH + self.now

    def _submit(self, pool, work, *arguments):
        """The work is done in one go, at some time between its thread's start and its end."""
        loop, future, random = asyncio.get_running_loop(), Future(), self._random
        is_slow = random.random() < self.slow_share
        seconds = random.uniform(0.5, 6) if is_slow else random.uniform(0.0002, 0.005)
        start = max(self.now, self._free_at[pool]) + 1e-6
        if pool and pool._max_workers == 1:
            self._free_at[pool] = start + seconds

        def begin():
            if future.set_running_or_notify_cancel():
                self.announce("slow thread" if is_slow else "thread")
                loop.call_later(seconds * random.random(), do)
            else:
                self.threads -= 1

        def do():
            try:
                loop.call_at(start + seconds, end, future.set_result, work(*arguments))
            except Exception as error:
                loop.call_at(start + seconds, end, future.set_exception, error)

        def end(conclude, outcome):
            self.threads -= 1
            conclude(outcome)

        self.threads += 1
        loop.call_at(start, begin)
        return future


def _cancel_the_rest(loop):
    """What a failed run left must not wake up in a later one."""
    loop.set_exception_handler(lambda *_: None)
    for _ in range(100):
        if not (tasks := asyncio.all_tasks(loop)):
            return
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=0.1))
