"""Forgetting a key, a person, or whatever has grown too old."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from warmslot.cache.folder import FOLDER as SNAPSHOTS
from warmslot.config.schema import Config
from warmslot.engine.call_reports import CallReports
from warmslot.engine.forgetting.names import Names
from warmslot.engine.forgetting.pending import Order, Pending
from warmslot.engine.forgetting.report import Report, describe
from warmslot.engine.forgetting.stores import Stores
from warmslot.engine.forgetting.workers import ask_workers
from warmslot.erasure import Erasure
from warmslot.models.deployment import Deployment
from warmslot.models.registry import ModelRegistry
from warmslot.models.resources import Resources, state_folder
from warmslot.observability.request_log import RequestLog
from warmslot.tasks import Tasks, give_way, until
from warmslot.usage.totals import FORGOTTEN, key_name_of

log = logging.getLogger(__name__)

GRACE_SECONDS = 2
"""For a call to send its last words. One that is still being uploaded, or is not read, is then cut off."""
RETRY_SECONDS = 5
SWEEPS_AN_AGE = 10
MAX_SWEEP_SECONDS = 3600
"""A sweep may write the plugins' database anew."""


class Forgetter:
    def __init__(
        self,
        config: Config,
        resources: Resources,
        registry: ModelRegistry,
        request_log: RequestLog,
        reports: CallReports,
        end_requests: Callable[[Erasure], Collection[object]],
    ) -> None:
        """`end_requests` fails the owner's requests, and returns those that have yet to settle."""
        self._cache = config.cache
        self._resources = resources
        self._registry = registry
        self._reports = reports
        self._end_requests = end_requests
        self.stores = Stores(resources, registry, request_log)
        self._state = state_folder(config)
        self.names = Names(self._state if config.cache.uses_disk else None)
        self._pending = Pending(resources.paths.state)
        self._calls: dict[asyncio.Task[object] | None, tuple[str, str]] = {}
        self._erasing: Erasure | None = None
        self._lock = asyncio.Lock()
        self._tasks = Tasks()
        self._timers = Tasks()
        self._retrying: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Before any model is loaded, which could warm again what is to be forgotten."""
        self._pending.load()
        for order in self._pending.orders:
            if order.name is not None:
                report = Report()
                await self._carry_out(order, report)
                log.warning("Went on with a `forget`. %s", " ".join(report.problems + describe(report.as_json())))
        self._retry_later()
        if max_age := self._cache.max_age:
            await self._sweep(max_age)
            self._timers.spawn(self._keep_sweeping(max_age))

    async def stop(self) -> None:
        await self._tasks.wait(self._resources.patience)
        await self._tasks.cancel()
        await self._timers.cancel()

    async def until_free(self, scope: str, account: str) -> None:
        """A call that comes during its owner's erasure waits, and then starts afresh."""
        if self._erasing:
            await until(lambda: not (self._erasing and self._erasing.owns(scope, account)))

    @contextlib.contextmanager
    def serving(self, scope: str, account: str) -> Iterator[None]:
        """Around a call that may store something."""
        task = asyncio.current_task()
        self._calls[task] = scope, account
        try:
            yield
        finally:
            self._calls.pop(task, None)

    async def forget(self, name: str, scopes: Iterable[str]) -> Report:
        """It goes on if the caller leaves."""
        order = Order(name=name, scopes=tuple(sorted(scopes)))
        return await asyncio.shield(self._tasks.spawn(self._forget(order)))

    async def forget_for_router(self, scope: str, lineage: str, model: Deployment) -> Report:
        """Nothing is written down: the router asks again until it has an answer."""
        self._calls.pop(asyncio.current_task(), None)  # The router's own call is in that scope.
        report = Report()
        await asyncio.shield(self._tasks.spawn(self._erase_here(Erasure(scopes=(scope,)), report)))
        # Two Warmslots may route different models to each other, and would pass it back and forth for ever.
        await ask_workers([model], [lineage], set(), report)
        return report

    async def _forget(self, order: Order) -> Report:
        report = Report(order.name or "")
        others = self.names.met(order.scopes) - {order.name}
        if others:
            report.notes.append(f"It shares its `scope` with {', '.join(sorted(others))}, whose data went with it.")
        if not order.scopes:
            report.notes.append("No key of that name is known, so only its usage could be found.")
        if not self._cache.uses_disk and os.path.exists(self._state / SNAPSHOTS):  # noqa: PTH110 - It never raises.
            report.notes.append(f"With `cache.disk: 0`, {self._state} is not used, and was not searched.")
        self._pending.add(order)
        await self._carry_out(order, report)
        await self._ask_workers(order, report)
        self._retry_later()
        return report

    async def _carry_out(self, order: Order, report: Report) -> None:
        await self._pending.save()
        await self._erase_here(order.erasure, report)
        if report.problems:
            report.problems.append("Ask again once that is mended. It is also tried again at the next start.")
        else:
            order.name = None
            await self._pending.save()

    async def _erase_here(self, erasure: Erasure, report: Report) -> None:
        async with self._lock:
            self._erasing = erasure
            try:
                await self._end_work(erasure, report)
                await self.stores.erase(erasure, report)
                if erasure.name:
                    await self._drop_name(erasure.name, report)
            finally:
                self._erasing = None
        resources = self._resources
        if self._cache.uses_disk and not (resources.database.folder and resources.store.has_disk):
            report.problems.append("`state_dir` can't be opened, or another Warmslot has it.")

    async def _end_work(self, erasure: Erasure, report: Report) -> None:
        """What a request stores on its way out is then erased with the rest."""
        started = time.monotonic()
        ended: set[object] = set()

        def is_over() -> bool:
            requests = self._end_requests(erasure)
            ended.update(requests)
            calls = [task for task, owner in self._calls.items() if task and erasure.owns(*owner)]
            if time.monotonic() - started > GRACE_SECONDS:
                for task in calls:
                    task.cancel()
            return not (requests or calls)

        try:
            async with asyncio.timeout(self._resources.patience):
                await until(is_over)
                await self._reports.until_sent()
        except TimeoutError:
            report.problems.append("A request in flight has not ended.")
        report.removed["requests"] += len(ended)

    async def _drop_name(self, name: str, report: Report) -> None:
        """A person's totals go to the key, whose own daily limit they still count against."""
        usage = self._resources.usage
        is_person = name not in self.names and key_name_of(name) in self.names
        people = (one for one in usage.names - self.names.met() if key_name_of(one) == name)
        for one in {name, *people}:
            report.removed["usage_rows"] += usage.forget(one, heir=key_name_of(name) if is_person else FORGOTTEN)
            await give_way()
        await usage.save()
        if usage.forgotten:
            report.problems.append("The file of usage could not be written.")

    async def _ask_workers(self, order: Order, report: Report) -> None:
        done = len(order.done)
        is_done = await ask_workers(self._registry.deployments.values(), order.scopes, order.done, report)
        is_over = is_done and order.name is None
        if is_over:
            self._pending.orders = [one for one in self._pending.orders if one is not order]
        if is_over or len(order.done) > done:
            await self._pending.save()

    def _retry_later(self) -> None:
        if not self._retrying or self._retrying.done():
            self._retrying = self._timers.spawn(self._retry_workers())

    async def _retry_workers(self) -> None:
        while orders := list(self._pending.orders):
            await asyncio.sleep(RETRY_SECONDS)
            for order in orders:
                if order in self._pending.orders:
                    await self._ask_workers(order, Report())

    async def _keep_sweeping(self, max_age: float) -> None:
        while True:
            await asyncio.sleep(min(max_age / SWEEPS_AN_AGE, MAX_SWEEP_SECONDS))
            await self._sweep(max_age)

    async def _sweep(self, max_age: float) -> None:
        report = Report()
        async with self._lock:
            await self.stores.erase(Erasure(before=time.time() - max_age), report)
        for problem in report.problems:
            log.warning("`cache.max_age`: %s", problem)
