"""The calls that move one model's state between its servers' slots and the snapshot store's files."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from warmslot.cache.fetcher import UnavailableError
from warmslot.cache.snapshot import Snapshot
from warmslot.cache.store import Insertion, SnapshotStore
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature, Resume
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UpstreamError
from warmslot.llamacpp.feature_checks import FeatureChecks
from warmslot.observability.misses.turns import Fate
from warmslot.observability.units import size
from warmslot.prefix.prefix import Point, Prefix
from warmslot.prefix.resume import spaced_checkpoints
from warmslot.scheduler.cost_model import CostModel

log = logging.getLogger(__name__)

MAX_CRASHES = 2
"""The server aborts on some files that it can't read. One loss may be chance."""
REWIND_CHANCE = 0.05
"""That a conversation goes back to one of its earlier checkpoints, before it is next swapped."""
MIN_DROPPED_BYTES = 32 * 1024**2
"""Fewer take no time that anyone would notice."""
SHARED_TOKENS = 1024
"""Each upload sends its last block of 256 tokens again, so one that is made ahead of time needs this many new ones."""
SHARING_RETURN = 10
"""Those must take this many times as long to evaluate as a save that is made just for that."""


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

    context: float = math.inf
    """The most tokens that a slot holds."""

    @property
    def quiet_seconds(self) -> float:
        """How long a conversation is silent before it is written to disk."""
        return self.store.quiet_seconds_for(can_cut=self.costs.capabilities.blocks)

    def is_worth_sharing(self, content: Prefix, save_seconds: float = 0.0) -> bool:
        """Whether other machines should get it now, and not only once its conversation has gone quiet."""
        tier = self.store.shared
        if not (tier and self.costs.capabilities.blocks) or tier.site.board.failure:
            return False
        matches = self.store.match(self.fingerprint, content, Resume.ANYWHERE)
        stored = max((match.start.length for match in matches if match.snapshot in tier.site.disk), default=0)
        tokens = content.tokens - content.tokens_in(stored)
        return tokens >= SHARED_TOKENS and tokens * self.costs.prefill.value > SHARING_RETURN * save_seconds

    @contextlib.contextmanager
    def insert(
        self, content: Prefix | None, *, is_branch: bool = False, is_quiet: bool = False, is_early: bool = False
    ) -> Iterator[Insertion]:
        """Reserve room for a `save` within the block. A conversation that `is_quiet` goes on to disk at once.

        A copy that `is_early` is of a slot that keeps its state, and is made only if memory has room to spare.
        """
        costs = self.costs
        if (
            not (costs.capabilities.snapshots and content and content.text)
            or content.is_disposable
            or self.has_changed()
        ):
            yield Insertion()
            return
        content = replace(content, slack=0)  # A file has only the window.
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
            is_stale=is_early,
            can_cut=costs.capabilities.blocks,
        )
        is_quiet = is_quiet or self.is_worth_sharing(content)
        exactly = is_branch or not costs.capabilities.rewinds
        with self.store.insert(snapshot, exactly=exactly, is_quiet=is_quiet, context=self.context) as insertion:
            if not (insertion.snapshot or is_early):
                cause = f"it needs {size(snapshot.size)}. Raise `cache.memory` or `cache.disk`, or free some space"
                self._not_saved(content, "save_no_room", cause)
            yield insertion

    async def save(self, client: Client, slot: int, insertion: Insertion) -> None:
        """A failed save costs a cache miss later, and nothing now."""
        snapshot = insertion.snapshot
        if not (snapshot and insertion.path and insertion.is_open):
            return
        await self.store.until_room(snapshot)
        try:
            answer = await client.post(f"/slots/{slot}?action=save", {"filename": insertion.path.name})
            content = _corrected(snapshot.content, answer["n_saved"])
            written = answer["n_written"]
            seconds = answer["timings"]["save_ms"] / 1000
        except (RequestError, KeyError) as error:
            self.store.abort(insertion)
            self.checks.observe(Feature.SNAPSHOTS, works=False)
            self._not_saved(snapshot.content, "save_failed", str(error))
            return
        # The snapshot may have been deleted since it was inserted, or a file of the model replaced.
        if not content or snapshot not in self.store or self.has_changed():
            self.store.abort(insertion)
            return
        snapshot.content = content
        if self.store.commit(insertion, written):
            self.checks.events["save"] += 1
            self.on_save(content, "save")
            self.costs.observe_save(content, written, seconds)
        else:
            self._not_saved(content, "save_failed", "the server did not write all of it. Its file system may be full")

    async def restore(self, client: Client, slot: int, snapshot: Snapshot, wanted: Prefix | None) -> bool:
        """Load a locked snapshot, which may lose checkpoints on the way. After False, the slot's content is unknown.

        If no prompt is `wanted` yet, it keeps its checkpoints, and does not count as used.
        """
        if self.has_changed():
            return False
        checkpoints = self._needed_checkpoints(snapshot.content, wanted) if wanted else None
        is_loaded = False
        try:
            async with self.store.materialize(snapshot, checkpoints, is_use=bool(wanted)) as path:
                is_loaded = await self._load(client, slot, snapshot, path)
        except UnavailableError:
            if is_loaded:  # The file changed while the server read it.
                await client.overwrite(slot)
            return False
        if is_loaded:
            snapshot.returns += bool(wanted)
            snapshot.is_stale = not wanted or snapshot.is_left_behind_by(wanted)
        return is_loaded

    async def erase(self, client: Client, slot: int) -> None:
        capabilities = self.costs.capabilities
        if not capabilities.generates:
            return  # An encoder's slots hold no state.
        if capabilities.live is Resume.ANYWHERE:
            await client.erase(slot)
        else:
            await client.overwrite(slot)

    async def _load(self, client: Client, slot: int, snapshot: Snapshot, path: Path) -> bool:
        capabilities = self.costs.capabilities
        if adapters := snapshot.content.adapters:
            # A slot forgets what it holds when its adapters change, so they are changed before the restore.
            await client.overwrite(slot, lora=adapters)
        elif capabilities.live is Resume.CHECKPOINTS and capabilities.saved is Resume.END:
            await client.overwrite(slot)  # On such a build, the last occupant's checkpoints would outlive the restore.
        try:
            answer = await client.post(f"/slots/{slot}?action=restore", {"filename": path.name})
        except UpstreamError as error:
            log.warning("%s: snapshot %s was refused: %s", self.checks.model, snapshot.name, error)
            self.checks.observe(Feature.SNAPSHOTS, works=False)
            self.store.evict(snapshot)
            return False
        except ServerLostError:
            snapshot.crashes += 1
            if snapshot.crashes >= MAX_CRASHES:
                self.store.evict(snapshot)
            raise
        self.costs.restore.observe(answer["timings"]["restore_ms"] / 1000, snapshot.size)
        return True

    def _needed_checkpoints(self, held: Prefix, wanted: Prefix) -> tuple[Point, ...] | None:
        """None for all. Each costs its bytes in this restore and the next save, and pays only if a turn is edited."""
        costs = self.costs
        if not (held.checkpoints and costs.capabilities.blocks):
            return None
        size = costs.capabilities.state_bytes
        seconds = size * (costs.restore.value + costs.save.value)
        start = held.reusable_for(wanted, Resume.CHECKPOINTS)
        needed = spaced_checkpoints(held, start, spacing=seconds / REWIND_CHANCE / costs.prefill.value)
        dropped = len(held.checkpoints) - len(needed)
        return needed if dropped * size >= MIN_DROPPED_BYTES else None

    def _not_saved(self, content: Prefix, event: Fate, cause: str) -> None:
        self.on_save(content, event)
        self.checks.events[event] += 1
        # The 1st, 2nd, 4th, 8th and so on, so that a lasting fault neither floods the log nor leaves it.
        if (count := self.checks.events[event]).bit_count() == 1:
            log.warning("%s: a snapshot was not saved: %s. (%d so far)", self.checks.model, cause.rstrip("."), count)


def _corrected(content: Prefix, tokens: int) -> Prefix | None:
    """A slot holds less than we thought when its prefill was cancelled, or the server dropped it."""
    if not tokens:
        return None
    if tokens >= content.tokens - 2:
        return replace(content, tokens=tokens)
    text = content.text[: len(content.text) * tokens // content.tokens]
    checkpoints = tuple(point for point in content.checkpoints if point.tokens < tokens)
    return replace(content, text=text, tokens=tokens, tail=0, checkpoints=checkpoints)
