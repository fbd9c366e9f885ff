"""One job's hold on a slot, from its grant to its release. `scheduler.state.State` names the states on the way."""

import asyncio
import contextlib
import math
import time
from dataclasses import replace
from typing import Any, Self

from warmslot.cache.snapshot import Snapshot
from warmslot.cache.store import Insertion
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature, Resume
from warmslot.llamacpp.client import Listener
from warmslot.llamacpp.errors import ServerLostError
from warmslot.llamacpp.views import Progress
from warmslot.pipeline.context import RequestContext
from warmslot.pipeline.lease import Lease
from warmslot.plugin import JSON
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.prompts.model import ServedModel
from warmslot.scheduler import room
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.state import Grant, Slot, State
from warmslot.slots.jobs import room_for
from warmslot.slots.pausing import ChatPart, CompletionPart, Part
from warmslot.slots.prefill import UNKNOWN, Prefill
from warmslot.slots.read_back import ReadBack
from warmslot.slots.slot_manager import SlotManager
from warmslot.tasks import Tasks

UNSEEN_TOKENS = b"\0"
"""Stands for the few that the server generates after a stream is closed."""


class SlotLease(Lease):
    """It is bound to one server process. However it ends, it gives back all that it took.

    It is made in the same step as its grant, and reserves its snapshots at once, so that the scheduler's next decision
    sees them. A chore takes a lease like any other, with no `ctx`.
    """

    def __init__(self, slots: SlotManager, model: ServedModel, grant: Grant, ctx: RequestContext | None = None) -> None:
        self.slots = slots
        self.model = model
        self.grant = grant
        self.job = grant.job
        self.plan = grant.plan
        self.slot = grant.slot
        self.server = slots.servers[self.slot.replica.number]
        self.client = self.server.client
        self.ctx = ctx
        self.generation = ctx.generation if ctx else None
        self.read_back = ReadBack(slots, self.slot, self.client, self.generation) if self.generation else None
        self.tasks = Tasks()
        """The lease lasts until these have ended."""
        self.held = self.plan.displaced
        """What the slot really holds, while the scheduler's view shows what it is going to hold."""
        self.restored: Snapshot | None = None
        self._prefill: Prefill | None = None
        self._resources = contextlib.ExitStack()
        self._unfinished_work = None if self.job.is_chore else slots.stop_idle_work(self.slot)

        self._evicting_ahead = [other for other in self.slot.replica.grants if other.state is State.EVICTING]
        if self.plan.save or self.job.is_pooling:
            grant.state = State.EVICTING
        self._copy = self._reserve_copy()
        self._source_lock = self._lock_source()
        self._displaced = self.reserve(self.held if self.plan.save else None)
        self._cleared = [self._lease_too(other) for other in self.plan.cleared]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            if isinstance(error, ServerLostError):
                await self.server.confirm()  # Or a retry could be given a slot of the dead process.
            if not isinstance(error, asyncio.CancelledError):
                await self.tasks.wait()
        finally:
            try:
                await self.tasks.cancel()
            finally:
                self.release()

    @property
    def is_interruptible(self) -> bool:
        """False until the server accepts the request, and during a pause.

        If we hang up earlier, it still runs the request, in a slot that we believe is idle.
        """
        return self._prefill is not None and self._prefill.is_accepted and not self.is_paused

    @property
    def may_reuse(self) -> bool:
        """Reusing another scope's tokens would show in `cached_tokens`, and in the time to the first token."""
        starts_clean = self.job.no_cache or (self.plan.clears_all and not self.plan.source)
        return not starts_clean and self.slot.scope in (None, *self.job.content.scopes)

    async def prepare(self) -> None:
        await self._save_copy()
        while any(other.state is State.EVICTING for other in self._evicting_ahead):
            await self.slots.changed()
        await self._evict()
        if isinstance(self.plan.source, Snapshot):
            self.enter(State.RESTORING)
            await self._restore(self.plan.source, self.job.content)
        if self.slots.snapshots.has_changed():
            self.slot.scope = UNKNOWN_SCOPE  # The job was queued before a write to the model's files.
        self.enter(State.PREFILL)

    async def post(self, path: str, body: JSON) -> Any:
        if self.job.is_pooling:
            self.held = None
        return await self.client.post(path, body)

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        assert self.generation
        self._prefill = Prefill(self, self.generation.turn.request)
        if not self.job.can_pause:
            await self._prefill.stream(path, body, listener)
            return
        kind = ChatPart if self.generation.turn.request.kind == "chat" else CompletionPart
        part = kind(self, self.generation, self._prefill, listener)
        await part.stream(path, body)
        if part.is_paused:
            await self._pause(part)

    def generating(self, tokens: int) -> None:
        assert self.generation
        self.grant.generated = max(tokens - self.generation.transcript.tokens, 0)
        # A resumed reply may show the last of its earlier text while its prefill still runs.
        if self.grant.state is State.PREFILL and self.grant.generated:
            self.enter(State.DECODE)
        if self.slot.replica.kv_capacity and self.grant.has_slot:
            self._grow()

    async def raw_reply(self) -> tuple[str, int] | None:
        return await self.read_back.raw_reply() if self.read_back else None

    async def settle(self) -> None:
        assert self.read_back
        assert self._prefill
        self.enter(State.SETTLING)
        with contextlib.suppress(RequestError):
            is_whole = await self.read_back.run(self.server.context)
            if is_whole and self._prefill.is_accepted:
                self.held = self.grant.content

    def release(self) -> None:
        if self.grant.state is State.RELEASED:
            return
        if self.held is UNKNOWN:
            # The server would reuse whatever is there: another scope's tokens, or a context that a reply has shifted.
            self.held = None
            self.slot.scope = UNKNOWN_SCOPE
        elif self.read_back and self.held is self.grant.content:
            self.held = self.read_back.with_reply(self.held)
        with self._resources:
            self.slots.release(self.grant, self.held)

    def enter(self, state: State) -> None:
        if self.grant.state is not State.RELEASED:
            self.grant.state = state
            self.slots.dispatch()

    def reserve(
        self, content: Prefix | None, *, is_branch: bool = False, is_quiet: bool = False, is_early: bool = False
    ) -> Insertion:
        """Room in the store for a `save` during this lease."""
        insertion = self.slots.snapshots.insert(content, is_branch=is_branch, is_quiet=is_quiet, is_early=is_early)
        return self._resources.enter_context(insertion)

    async def save(self, insertion: Insertion) -> None:
        await self.slots.snapshots.save(self.client, self.slot.id, insertion)

    async def restore_early(self, snapshot: Snapshot) -> None:
        """Load a locked snapshot that no request has asked for yet."""
        self.slot.hint = None
        self.slot.last_used = time.monotonic()  # Or it would be the first to be evicted.
        await self._restore(snapshot, None)

    async def erase(self) -> None:
        self.slots.stop_idle_work(self.slot)
        self.held = None
        if self.slots.sends_slot_ids:
            await self.slots.snapshots.erase(self.client, self.slot.id)
        else:
            # The server may be using the slot of this number. An erase waits for it, where an overwrite could harm it.
            await self.client.erase(self.slot.id)
        self.slot.scope = None
        self.slot.last_used = -math.inf

    def check_reuse(self, progress: Progress) -> None:
        """Compare the server's first report with the plan. If a restore gave far too little, find what is at fault."""
        planned = min(self.plan.reused, self.plan.start.tokens, progress.total - 1)
        is_as_planned = progress.cached >= 0.75 * planned - 2 * FEW_TOKENS
        if not is_as_planned:
            self.slots.events["misprediction"] += 1
        if not self.restored:
            return
        content = self.restored.content
        unused = [point for point in content.checkpoints if progress.cached < point.tokens <= self.plan.start.tokens]
        if unused and not is_as_planned:
            real = tuple(point for point in content.checkpoints if point not in unused)
            self.restored.content = replace(content, checkpoints=real)
        else:
            self.slots.checks.observe(Feature.SNAPSHOTS, works=is_as_planned)

    def _lease_too(self, grant: Grant) -> "SlotLease":
        """A lease on another slot that this one's work needs. It ends with this one at the latest."""
        lease = SlotLease(self.slots, self.model, grant)
        self._resources.callback(lease.release)
        return lease

    def _reserve_copy(self) -> "tuple[SlotLease, Insertion] | None":
        """Another slot is copied through a snapshot. From here on, that snapshot is the plan's source."""
        source = self.plan.source
        if not isinstance(source, Slot):
            return None
        assert source.grant
        original = self._lease_too(source.grant)
        insertion = original.reserve(original.held)
        self.slots.scheduler.redirect(self.grant, insertion.snapshot)
        return original, insertion

    async def _save_copy(self) -> None:
        if self._copy:
            original, insertion = self._copy
            await original.save(insertion)
            original.release()

    def _lock_source(self) -> contextlib.ExitStack:
        lock = self._resources.enter_context(contextlib.ExitStack())
        source = self.plan.source
        if isinstance(source, Snapshot):
            is_leaving = source.is_left_behind_by(self.job.content)
            lock.enter_context(self.slots.snapshots.store.lock(source, is_leaving=is_leaving))
        return lock

    async def _evict(self) -> None:
        if self.plan.skips_save:
            self.slots.events["save_skipped"] += 1
        await self._finish_idle_work()
        await self.save(self._displaced)
        await self._clear(self._cleared)
        if self.job.is_pooling:
            await self._take_all_slots()

    async def _finish_idle_work(self) -> None:
        """A snapshot that resumes only from its end is of use only if it is a prefix of the next turn."""
        snapshot = self._displaced.snapshot
        resumes_from_end = self.slots.costs.capabilities.saved is Resume.END
        if snapshot and self._displaced.is_new and self._unfinished_work and resumes_from_end:
            with contextlib.suppress(RequestError):
                self.held = await self._unfinished_work.finish(self.client, snapshot.content)
                snapshot.content = replace(self.held, checkpoints=())

    async def _clear(self, leases: "list[SlotLease]") -> None:
        """Save and empty the slots that the scheduler has set aside to make room."""
        for lease in leases:
            with contextlib.suppress(RequestError):
                await lease.save(lease._displaced)
                await lease.erase()
            lease.release()

    async def _take_all_slots(self) -> None:
        """The server puts a pooling request's inputs in any slots, and reuses what they hold whatever it is told."""
        scope = self.job.content.scope
        for slot in self.slot.replica.slots:
            if slot.scope not in (None, scope):
                if slot is self.slot:
                    self.held = None
                await self.client.erase(slot.id)
            slot.scope = scope

    async def _restore(self, snapshot: Snapshot, wanted: Prefix | None) -> None:
        self.held = None
        self.slot.scope = UNKNOWN_SCOPE
        with self._source_lock:
            if await self.slots.snapshots.restore(self.client, self.slot.id, snapshot, wanted):
                self.restored = snapshot
                self.held = snapshot.content
                self.slot.scope = snapshot.content.scope
        success = "restore" if wanted else "early_restore"
        self.slots.events[success if self.restored else "failed_restore"] += 1

    async def _pause(self, part: Part) -> None:
        """Save the reply so far, and free its room. Without a snapshot, its next lease evaluates it again."""
        assert self.read_back
        assert self._prefill
        self.is_paused = True
        self.enter(State.PAUSED)
        self.slots.events["pause"] += 1
        await self.read_back.until_idle()
        if part.has_overflowed:
            self.slots.events["pool_overflow"] += 1
            self.held = None
        elif self._prefill.is_accepted:
            unseen = b"" if self.slots.costs.capabilities.rewinds else UNSEEN_TOKENS
            self.held = self.grant.content.extended(part.written.encode() + unseen, part.tokens)
        if self.held and self.held is not UNKNOWN and not self.grant.has_deleted(self.held):
            await self.save(self.reserve(self.held))
        await self.erase()

    def _grow(self) -> None:
        """Take more of a unified KV cache when the reply has used half of its spare room."""
        grant = self.grant
        used = grant.content.tokens + grant.generated
        wanted = room_for(used, self.job.max_tokens - grant.generated, self.model.context)
        if 2 * (grant.reserved_tokens - used) >= wanted - used:
            return
        grant.reserved_tokens = wanted
        room.pause_excess(self.slot.replica)
        cleared = [self._lease_too(other) for other in self.slots.scheduler.make_room(self.slot.replica)]
        if cleared:
            self.tasks.spawn(self._clear(cleared))
