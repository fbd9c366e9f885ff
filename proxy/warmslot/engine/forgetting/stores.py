"""Carrying out an erasure in each of this machine's stores."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Iterator
from typing import Any

from warmslot.engine.forgetting.report import Report
from warmslot.erasure import Erasure, is_ownerless
from warmslot.memo import clear_memos
from warmslot.models.local import LocalDeployment
from warmslot.models.registry import ModelRegistry
from warmslot.models.remote import RemoteDeployment
from warmslot.models.resources import Resources
from warmslot.observability.request_log import RequestLog
from warmslot.prefix.prefix import Selector, selector_of
from warmslot.shares import ScopedCache


class Stores:
    def __init__(self, resources: Resources, registry: ModelRegistry, request_log: RequestLog) -> None:
        self._resources = resources
        self._registry = registry
        self._request_log = request_log
        self.caches: list[ScopedCache[Any, Any]] = []
        """Warmslot's own. Plugins see to theirs."""

    async def erase(self, erasure: Erasure, report: Report) -> None:
        """One store's failure keeps no other from being cleared.

        Slots go before the snapshots that they could still be saved to, and plugins before the database.
        """
        which = selector_of(erasure)
        with _step(report, "The slots"):
            await self._slots(which, report, is_whole=bool(erasure.scopes))
        with _step(report, "The snapshots"):
            await self._snapshots(erasure, report)
        if erasure.scopes and (shared := self._resources.store.shared):
            with _step(report, "The shared cache"):
                await shared.forget_scopes(erasure.scopes)
        for failure in await self._registry.plugins.forget(erasure):
            report.problems.append(failure.message)
        with _step(report, "The plugins' database"):
            await self._database(erasure, report)
        for cache in self.caches:
            cache.forget(erasure)
        clear_memos()
        for deployment in self._registry.deployments.values():
            if isinstance(deployment, RemoteDeployment):
                deployment.backend.own_reuse.forget(which)
        report.removed["records"] += self._request_log.forget(erasure)

    async def _slots(self, which: Selector, report: Report, *, is_whole: bool) -> None:
        """If it `is_whole`, the owner's requests have ended, and so its slots can be waited for."""
        loader = self._registry.loader
        async with asyncio.timeout(self._resources.patience):
            backends = await loader.backends()
            with_ram_cache: list[LocalDeployment] = []
            for deployment in loader.deployments:
                backend = deployment.local
                if backend and backend.launched.has_ram_cache and any(which(one.content) for one in backend.past_turns):
                    with_ram_cache.append(deployment)
            for backend in backends:
                report.removed["slots"] += sum(map(which, backend.held()))
                backend.eraser.forget(which)
            if is_whole:
                await asyncio.gather(*(backend.eraser.until_forgotten(which) for backend in backends))
            # Nothing but the server's end empties its own RAM cache.
            await asyncio.gather(*map(loader.restart, with_ram_cache))

    async def _snapshots(self, erasure: Erasure, report: Report) -> None:
        removed = await self._resources.store.erase(erasure)
        report.removed["snapshots"] += len(removed)
        contents = (snapshot.content for snapshot in removed)
        if erasure.scopes and (count := sum(is_ownerless(one.owner, one.account) for one in contents)):
            report.notes.append(_ownerless(f"Their {count} snapshots were removed too."))

    async def _database(self, erasure: Erasure, report: Report) -> None:
        tally = await self._resources.database.forget(erasure)
        report.removed["responses"] += tally["responses"]
        report.removed["plugin_values"] += tally["values"]
        if count := tally["ownerless_values"]:
            report.notes.append(_ownerless(f"The {count} values that plugins stored for them were removed too."))
        if count := tally["ownerless_responses"]:
            remedy = "`cache.max_age` or `warmslot cache clear` removes them."
            report.notes.append(_ownerless(f"Their {count} stored responses may be anyone's, and were kept. {remedy}"))


def _ownerless(outcome: str) -> str:
    return f"The narrowed scopes that an earlier release stored have no known owner. {outcome}"


@contextlib.contextmanager
def _step(report: Report, store: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        report.problems.append(f"{store} could not be cleared: {str(error) or 'it took too long'}.")
