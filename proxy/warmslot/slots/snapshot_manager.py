"""Moving one model's state between its slots and the snapshot store."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from warmslot.cache.snapshot import Snapshot, Tier
from warmslot.cache.store import Insertion, SnapshotStore
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature, Resume
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UpstreamError
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.observability.misses.turns import Fate
from warmslot.observability.units import size
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.cost_model import CostModel

log = logging.getLogger(__name__)

MAX_CRASHES = 2
"""The server aborts on some files that it can't read. One loss may be chance."""


@dataclass(frozen=True)
class SnapshotManager:
    store: SnapshotStore
    fingerprint: str
    costs: CostModel
    checks: FeatureChecks
    has_changed: Callable[[], bool] = lambda: False
    """Whether `fingerprint` may no longer be true of the servers. The model is then loaded anew."""

    on_save: Callable[[Prefix, Fate], None] = lambda content, fate: None
    """Told how each attempt ended."""

    @property
    def quiet_seconds(self) -> float:
        """How long a conversation is silent before it is written to disk."""
        return self.store.quiet_seconds

    @contextlib.contextmanager
    def insert(self, content: Prefix | None, *, is_branch: bool = False, is_quiet: bool = False) -> Iterator[Insertion]:
        """Reserve room for a `save` within the block. A conversation that `is_quiet` goes on to disk at once."""
        costs = self.costs
        if not (costs.capabilities.snapshots and content and content.text) or self.has_changed():
            yield Insertion()
            return
        if costs.capabilities.saved is not Resume.CHECKPOINTS:
            content = replace(content, checkpoints=())
        snapshot = Snapshot(
            content,
            model=self.checks.model,
            fingerprint=self.fingerprint,
            size=costs.snapshot_bytes(content),
            seconds=content.tokens * costs.prefill.value,
            used=time.monotonic(),
            is_branch=is_branch,
            tier=Tier.DISK if is_quiet else Tier.MEMORY,
        )
        with self.store.insert(snapshot, exactly=is_branch or not costs.capabilities.rewinds) as insertion:
            if not insertion.snapshot:
                cause = f"it needs {size(snapshot.size)}. Raise `cache.memory` or `cache.disk`, or free some space"
                self._not_saved(content, "save_no_room", cause)
            yield insertion

    async def save(self, client: Client, slot: int, insertion: Insertion) -> None:
        """A failed save costs a cache miss later, and nothing now."""
        snapshot = insertion.snapshot
        if not (snapshot and insertion.is_new):
            return
        await self.store.files.settled()
        try:
            answer = await client.post(f"/slots/{slot}?action=save", self._file(snapshot))
            tokens, written, seconds = answer["n_saved"], answer["n_written"], answer["timings"]["save_ms"] / 1000
        except (RequestError, KeyError) as error:
            self.checks.observe(Feature.SNAPSHOTS, works=False)
            self._not_saved(snapshot.content, "save_failed", str(error))
        else:
            content = self._corrected(snapshot.content, tokens)
            # The snapshot may have been deleted since it was reserved, or a file of the model replaced.
            if content and snapshot in self.store.snapshots and not self.has_changed():
                snapshot.content = content
                if self.store.commit(snapshot, written):
                    self.checks.events["save"] += 1
                    self.on_save(content, "save")
                    self.costs.observe_save(content, written, seconds)
                    return
                self._not_saved(
                    content, "save_failed", "the server did not write all of it. Its file system may be full"
                )
        self.store.abort(snapshot)

    async def restore(self, client: Client, slot: int, snapshot: Snapshot, wanted: Prefix) -> bool:
        """Load a pinned snapshot. After False, the slot's content is unknown."""
        started = time.perf_counter()
        if self.has_changed() or not (is_unchanged := await self.store.check(snapshot)):
            return False
        checking = time.perf_counter() - started
        if adapters := snapshot.content.adapters:
            # A slot forgets what it holds when its adapters change, so they are changed before the restore.
            await client.overwrite(slot, lora=adapters)
        elif self.costs.capabilities.live is Resume.CHECKPOINTS and self.costs.capabilities.saved is Resume.END:
            await client.overwrite(slot)  # On such a build, the last occupant's checkpoints would outlive the restore.
        try:
            answer = await client.post(f"/slots/{slot}?action=restore", self._file(snapshot))
        except UpstreamError as error:
            log.warning("%s: snapshot %s was refused: %s", self.checks.model, snapshot.name, error)
            self.checks.observe(Feature.SNAPSHOTS, works=False)
            self.store.discard(snapshot)
            return False
        except ServerLostError:
            snapshot.crashes += 1
            if snapshot.crashes >= MAX_CRASHES:
                self.store.discard(snapshot)
            raise
        if not await is_unchanged():
            await client.overwrite(slot)
            return False
        restoring = answer["timings"]["restore_ms"] / 1000
        # The check's time may include a wait for the save, which is no part of the rate.
        self.costs.restore.observe(restoring + min(checking, restoring), snapshot.size)
        snapshot.returns += 1
        snapshot.is_stale = snapshot.is_left_behind_by(wanted)
        return True

    async def erase(self, client: Client, slot: int) -> None:
        capabilities = self.costs.capabilities
        if not capabilities.generates:
            return  # An encoder's slots hold no state.
        if capabilities.live is Resume.ANYWHERE:
            await client.erase(slot)
        else:
            await client.overwrite(slot)

    def _corrected(self, content: Prefix, tokens: int) -> Prefix | None:
        """A slot holds less than we thought when its prefill was cancelled, or the server dropped it."""
        if not tokens or tokens >= content.tokens - 2:
            return replace(content, tokens=tokens) if tokens else None
        text = content.text[: len(content.text) * tokens // content.tokens]
        checkpoints = tuple(point for point in content.checkpoints if point.tokens < tokens)
        return replace(content, text=text, tokens=tokens, tail=0, checkpoints=checkpoints)

    def _not_saved(self, content: Prefix, event: Fate, cause: str) -> None:
        self.on_save(content, event)
        self.checks.events[event] += 1
        # The 1st, 2nd, 4th, 8th and so on, so that a lasting fault neither floods the log nor leaves it.
        if (count := self.checks.events[event]).bit_count() == 1:
            log.warning("%s: a snapshot was not saved: %s. (%d so far)", self.checks.model, cause.rstrip("."), count)

    def _file(self, snapshot: Snapshot) -> dict[str, str]:
        return {"filename": self.store.files.path(snapshot).name}
