"""Moving one model's state between its slots and the snapshot store."""

import contextlib
import logging
import time
from dataclasses import dataclass, replace

from warmslot.errors import RequestError
from warmslot.servers.client import Client, RefusalError
from warmslot.slots.prefix import Content, PrefixIndex
from warmslot.slots.rates import Rates
from warmslot.slots.shelf import StoredSnapshot
from warmslot.slots.state import Snapshot
from warmslot.slots.store import SnapshotStore

log = logging.getLogger(__name__)


async def overwrite(client: Client, slot: int | None) -> None:
    """Leave one token in a slot. Unlike erasing, this works with a projector, and drops checkpoints."""
    pin = {} if slot is None else {"id_slot": slot}
    await client.post("/completion", {"prompt": ".", "n_predict": 1, "cache_prompt": False, **pin})


@dataclass(frozen=True)
class Keeper:
    store: SnapshotStore
    model: str
    fingerprint: str
    rates: Rates

    @property
    def index(self) -> PrefixIndex[Snapshot]:
        return self.store.index(self.fingerprint)

    def expect(self, content: Content) -> StoredSnapshot | None:
        """Announce a snapshot, which must then be passed to `save`. None if none is needed, or fits."""
        abilities = self.rates.abilities
        if not abilities.snapshots or not content.text or abilities.is_saved(content, self.index):
            return None
        return self.store.expect(self.model, self.fingerprint, content, abilities.snapshot_size(content.tokens))

    async def save(self, client: Client, slot: int, snapshot: StoredSnapshot) -> None:
        """A failed save costs a cache miss later, and nothing now."""
        written, content = 0, snapshot.content
        try:
            with contextlib.suppress(RequestError):
                answer = await client.post(f"/slots/{slot}?action=save", self._file(snapshot))
                content = _corrected(content, answer["n_saved"])
                written = answer["n_written"] if content.tokens else 0
                self.rates.save.observe(answer["timings"]["save_ms"] / 1000, written)
        finally:
            self.store.finish(snapshot, written, content, rewinds=self.rates.abilities.rewinds)

    async def restore(self, client: Client, slot: int, snapshot: StoredSnapshot) -> bool:
        """Load a claimed snapshot. After False, the slot's content is unknown."""
        started = time.perf_counter()
        async with self.store.reading(snapshot) as is_unchanged:
            checking = time.perf_counter() - started
            if not is_unchanged:
                return False
            if not self.rates.abilities.rewinds:
                await overwrite(client, slot)  # The last occupant's checkpoints would outlive the restore.
            try:
                answer = await client.post(f"/slots/{slot}?action=restore", self._file(snapshot))
            except RefusalError as error:
                log.warning("%s: snapshot %s was refused: %s", self.model, snapshot.name, error)
                self.store.discard(snapshot)
                return False
            if not await is_unchanged():
                await overwrite(client, slot)
                return False
        restoring = answer["timings"]["restore_ms"] / 1000
        # The check's time may include a wait for the save, which is no part of the rate.
        self.rates.restore.observe(restoring + min(checking, restoring), snapshot.size)
        return True

    async def erase(self, client: Client, slot: int) -> None:
        if self.rates.abilities.snapshots and self.rates.abilities.rewinds:
            await client.post(f"/slots/{slot}?action=erase", {})
        else:
            await overwrite(client, slot)

    def forget(self, content: Content) -> None:
        """Discard the snapshots of the conversation that `content` belongs to."""
        for snapshot in list(self.store.snapshots):
            held = snapshot.content
            if (snapshot.fingerprint, held.scope, held.topic) == (
                self.fingerprint,
                content.scope,
                content.topic,
            ):
                self.store.discard(snapshot)

    def _file(self, snapshot: Snapshot) -> dict[str, str]:
        return {"filename": self.store.path(snapshot).name}


def _corrected(content: Content, tokens: int) -> Content:
    """A slot holds less than we thought when its prefill was cancelled, or the server dropped it."""
    if tokens >= content.tokens - 2:
        return replace(content, tokens=tokens)
    return replace(content, text=content.text[: len(content.text) * tokens // content.tokens], tokens=tokens)
