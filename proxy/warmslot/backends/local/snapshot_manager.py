"""Moving one model's state between its slots and the snapshot store."""

import contextlib
import logging
import time
from dataclasses import dataclass, replace

from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.scheduler.cost_model import CostModel
from warmslot.scheduler.prefix import CachedPrefix, PrefixIndex
from warmslot.scheduler.state import Snapshot
from warmslot.snapshots.disk import StoredSnapshot
from warmslot.snapshots.store import SnapshotStore

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SnapshotManager:
    store: SnapshotStore
    model: str
    fingerprint: str
    costs: CostModel
    checks: FeatureChecks

    @property
    def index(self) -> PrefixIndex[Snapshot]:
        return self.store.index(self.fingerprint)

    def reserve(self, content: CachedPrefix | None) -> contextlib.AbstractContextManager[StoredSnapshot | None]:
        """For a `save` within the block. None if no snapshot is needed, or none fits."""
        capabilities = self.costs.capabilities
        if not content or not content.text or self.index.covers(content, exactly=not capabilities.rewinds):
            return contextlib.nullcontext()
        return self.store.reserve(self.model, self.fingerprint, content, capabilities.snapshot_size(content.tokens))

    async def save(self, client: Client, slot: int, snapshot: StoredSnapshot | None) -> None:
        """A failed save costs a cache miss later, and nothing now."""
        if not snapshot:
            return
        written, content = 0, snapshot.content
        with contextlib.suppress(RequestError, KeyError):
            answer = await client.post(f"/slots/{slot}?action=save", self._file(snapshot))
            content = _corrected(content, answer["n_saved"])
            written = answer["n_written"] if content.tokens else 0
            self.costs.save.observe(answer["timings"]["save_ms"] / 1000, written)
        if not written:
            self.checks.observe(Feature.SNAPSHOTS, works=False)
        self.store.commit(snapshot, written, content, rewinds=self.costs.capabilities.rewinds)

    async def restore(self, client: Client, slot: int, snapshot: StoredSnapshot) -> bool:
        """Load a pinned snapshot. After False, the slot's content is unknown."""
        started = time.perf_counter()
        if not (is_unchanged := await self.store.check(snapshot)):
            return False
        checking = time.perf_counter() - started
        if adapters := snapshot.content.adapters:
            # A slot forgets what it holds when its adapters change, so they are changed before the restore.
            await client.overwrite(slot, lora=adapters)
        elif not self.costs.capabilities.rewinds:
            await client.overwrite(slot)  # The last occupant's checkpoints would outlive the restore.
        try:
            answer = await client.post(f"/slots/{slot}?action=restore", self._file(snapshot))
        except UpstreamError as error:
            log.warning("%s: snapshot %s was refused: %s", self.model, snapshot.name, error)
            self.checks.observe(Feature.SNAPSHOTS, works=False)
            self.store.discard(snapshot)
            return False
        if not await is_unchanged():
            await client.overwrite(slot)
            return False
        restoring = answer["timings"]["restore_ms"] / 1000
        # The check's time may include a wait for the save, which is no part of the rate.
        self.costs.restore.observe(restoring + min(checking, restoring), snapshot.size)
        return True

    async def erase(self, client: Client, slot: int) -> None:
        if self.costs.capabilities.rewinds:
            await client.post(f"/slots/{slot}?action=erase", {})
        else:
            await client.overwrite(slot)

    def forget(self, content: CachedPrefix) -> None:
        """Discard the snapshots of the conversation that `content` belongs to."""
        for snapshot in list(self.store.snapshots):
            held = snapshot.content
            is_same = (held.scope, held.conversation_key) == (content.scope, content.conversation_key)
            if is_same and snapshot.fingerprint == self.fingerprint:
                self.store.discard(snapshot)

    def _file(self, snapshot: Snapshot) -> dict[str, str]:
        return {"filename": self.store.path(snapshot).name}


def _corrected(content: CachedPrefix, tokens: int) -> CachedPrefix:
    """A slot holds less than we thought when its prefill was cancelled, or the server dropped it."""
    if tokens >= content.tokens - 2:
        return replace(content, tokens=tokens)
    return replace(content, text=content.text[: len(content.text) * tokens // content.tokens], tokens=tokens)
