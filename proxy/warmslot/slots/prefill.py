"""Evaluating a lease's prompt, with a stop at each of its cuts.

Whoever wants a prefill to stop puts a `Cut` in its job, or in its grant while it runs. Each cut takes one more call to
the server, yet the client sees one request, with one count of its tokens.
"""

import bisect
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from warmslot.cache.store import Insertion
from warmslot.llamacpp.client import Client, Listener
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.supervisor import Server
from warmslot.llamacpp.views import Progress
from warmslot.plugin import JSON, Request
from warmslot.prefix.prefix import UNKNOWN_SCOPE, Prefix
from warmslot.prefix.resume import after_prefill
from warmslot.prompts.model import ServedModel
from warmslot.scheduler import room
from warmslot.scheduler.planner import FEW_TOKENS
from warmslot.scheduler.state import Action, Cut, Grant, State
from warmslot.slots.read_back import ReadBack
from warmslot.slots.slices import Slice, Slicer, progress_in
from warmslot.slots.slot_manager import SlotManager
from warmslot.slots.steps import Pace
from warmslot.tasks import Tasks

UNKNOWN = Prefix(UNKNOWN_SCOPE, b"", 0)
"""What a slot holds from the start of a call to the server, until we have seen how that ended."""


class Leased(Protocol):
    """What a prefill needs of its `SlotLease`, which describes these members."""

    slots: SlotManager
    model: ServedModel
    grant: Grant
    server: Server
    client: Client
    read_back: ReadBack | None
    tasks: Tasks
    held: Prefix | None

    @property
    def may_reuse(self) -> bool: ...
    def enter(self, state: State) -> None: ...
    def check_reuse(self, progress: Progress) -> None: ...
    def reserve(self, content: Prefix | None, *, is_branch: bool = False) -> Insertion: ...
    async def save(self, insertion: Insertion) -> None: ...


class Prefill:
    def __init__(self, lease: Leased, request: Request) -> None:
        """`request` has the prompt's images and adapters."""
        self._lease = lease
        self._grant = lease.grant
        self._slots = lease.slots
        self._capabilities = lease.slots.costs.capabilities
        self._slicer = Slicer(request, lease.grant.content, lease.model)
        self._earlier: Progress | None = None
        """What the calls so far have done together."""
        self._encoding_since: float | None = None
        self.is_accepted = False
        """Whether the server has put the request itself in the slot."""

    async def run(
        self, must_stop: Callable[[Progress], bool], on_progress: Callable[[Progress], object] = lambda progress: None
    ) -> bool:
        """Evaluate up to the last cut. `must_stop` is asked at each. Returns False if it has ended the prefill."""
        grant = self._grant
        pace = Pace(self._slots, grant)
        grant.is_stepping = pace.is_needed
        try:
            needs_tokens = grant.is_stepping or grant.cuts_that(Action.SAVE)
            if needs_tokens and await self._count_tokens() >= self._lease.server.context:
                return True  # The server will refuse the prompt, so no part of it is worth evaluating.
            while cut := await self._next_cut(pace):
                step = await self._evaluate_to(cut, on_progress)
                self._pass(cut)
                self._slots.dispatch()
                if step and must_stop(self._so_far()):
                    return False
                if step and grant.is_stepping:
                    await pace.after(step)
                    if grant.must_pause.is_set() and must_stop(self._so_far()):
                        return False
            return True
        finally:
            grant.is_stepping = False
            self._pass(Cut(len(grant.content.text), Action.SAVE))

    async def stream(self, path: str, body: JSON, listener: Listener) -> None:
        """Evaluate up to the last cut, and then send the request itself."""

        def report(progress: Progress) -> bool:
            return listener({"prompt_progress": progress.fields()})

        if not await self.run(must_stop=report, on_progress=report):
            return
        if shared := await self._send(path, body, listener):
            await self._share(shared)
            await self._send(path, body, listener)

    @property
    def _may_reuse(self) -> bool:
        """What an earlier call of this very prefill has left may always be reused."""
        return self._earlier is not None or self._lease.may_reuse

    async def _count_tokens(self) -> int:
        tokens = len(await self._slicer.token_ends())
        if not self._grant.content.media_tokens:
            self._grant.content = self._grant.content.counted(tokens)
        return tokens

    async def _next_cut(self, pace: Pace) -> Cut | None:
        """It is chosen only when the one before is done, as a job that arrives meanwhile may ask for a resume point."""
        grant = self._grant
        cut = next((cut for cut in grant.cuts if cut.action is not Action.SHARE), None)
        if not grant.is_stepping:
            return cut
        ends = await self._slicer.token_ends()
        done = self._earlier.processed if self._earlier else 0
        if self._lease.held and self._may_reuse:
            start = self._lease.held.reusable_for(grant.content, self._capabilities.live)
            done = max(done, bisect.bisect_right(ends, start.length))
        goal = bisect.bisect_right(ends, cut.length) if cut else len(ends)
        if goal - done <= 1.5 * pace.step:
            return cut
        tokens = done + pace.step
        return Cut(ends[tokens - 1], Action.YIELD, tokens)

    def _pass(self, cut: Cut) -> None:
        self._grant.sent = cut.length
        self._grant.cuts = [later for later in self._grant.cuts if later > cut]

    async def _evaluate_to(self, cut: Cut, on_progress: Callable[[Progress], object]) -> Progress | None:
        """Returns what that one call took. None if no whole token lies before the cut."""
        self._grant.sent = cut.length
        piece = await self._slicer.up_to(cut)
        if not piece:
            return None
        step = await self._evaluate(piece, on_progress)
        if cut.action is Action.SAVE:
            await self._save_branch(cut)
        return step

    async def _evaluate(self, piece: Slice, on_progress: Callable[[Progress], object]) -> Progress:
        lease = self._lease
        grant = self._grant

        def follow(progress: Progress) -> None:
            grant.unevaluated = max(grant.content.tokens - max(progress.processed, progress.cached), 1)
            on_progress(self._of_whole_prompt(self._with_earlier(progress)))

        before = lease.held
        lease.held = UNKNOWN
        reports = await piece.evaluate(lease.client, grant.slot.id, self._capabilities, follow, reuse=self._may_reuse)
        lease.held = after_prefill(before, piece.content, reports, self._capabilities)
        grant.slot.scope = grant.content.scope
        if not self._earlier:
            lease.check_reuse(reports[-1])
        self._earlier = self._with_earlier(reports[-1])
        return reports[-1]

    async def _save_branch(self, cut: Cut) -> None:
        lease = self._lease
        content = lease.held
        assert content
        # Within the system prompt and tools, or where strangers part, it belongs to no one conversation.
        if not self._grant.plan.is_own_branch or cut.length <= max(self._grant.job.preamble, default=0):
            content = replace(content, conversation_key="")
        insertion = lease.reserve(content, is_branch=True)
        await lease.save(insertion)
        self._slots.events["resume_point"] += insertion.is_new

    async def _send(self, path: str, body: JSON, listener: Listener) -> Progress | None:
        """Send the request. If it is closed after its prefill, to share that, returns what the prefill took."""
        lease = self._lease
        before = lease.held
        reports: list[Progress] = []
        shared = None

        def follow(event: JSON) -> bool:
            nonlocal shared
            self.is_accepted = True
            self._grant.slot.scope = self._grant.content.scope
            progress = progress_in(event)
            was_done = bool(reports) and reports[-1].is_done
            if progress and not was_done:
                reports.append(progress)
                self._advance(before, reports)
            is_prefill_done = "prompt_progress" in event and progress and progress.is_done
            if listener(self._as_one(event)):
                return True
            if is_prefill_done and self._is_awaited:
                shared = progress
                self.is_accepted = False
            return shared is not None

        fields = self._capabilities.fields_for(self._grant.slot.id if self._slots.sends_slot_ids else None)
        fields["n_cache_reuse"] = self._grant.job.shift_tokens
        fields["cache_prompt"] = self._may_reuse
        lease.held = UNKNOWN
        try:
            await lease.client.stream(path, body | fields, follow)
        except UpstreamError:
            if not self.is_accepted:
                lease.held = before  # A refusal leaves the slot as it was.
            raise
        return shared

    def _advance(self, before: Prefix | None, reports: list[Progress]) -> None:
        """Tell the scheduler how far the request's own prefill has got."""
        grant = self._grant
        progress = reports[-1]
        grant.content = after_prefill(before, grant.content, reports, self._capabilities)
        if len(reports) == 1:
            self._begin(progress)
        grant.unevaluated = progress.total - max(progress.cached, progress.processed)
        if grant.unevaluated:
            return
        self._measure_encoding(progress)
        grant.unencoded = 0
        if grant.has_slot:  # An edit or a regeneration may wait for the slot, if it knows of the checkpoints.
            self._slots.scheduler.hold(grant.slot, grant.content)

    def _begin(self, progress: Progress) -> None:
        """The server has counted the prompt."""
        lease = self._lease
        grant = self._grant
        if grant.state is State.PREFILL:
            grant.reserved_tokens += progress.total - grant.job.content.tokens
            room.pause_excess(grant.slot.replica)
        if not self._earlier:
            lease.check_reuse(progress)
        if grant.content.media_tokens and lease.read_back:
            turn = lease.read_back.generation.turn
            model = lease.model
            lease.tasks.spawn(model.counts.learn(turn.request, turn.prompt.text, progress.total, model.context))
            must_encode = grant.plan.images and progress.cached < grant.plan.reused + grant.content.media_tokens / 2
            if must_encode and not progress.is_done:
                self._encoding_since = time.monotonic()

    def _measure_encoding(self, progress: Progress) -> None:
        if self._encoding_since is None:
            return
        costs = self._slots.costs
        content = self._grant.content
        text_tokens = min(progress.total - progress.cached, content.tokens - content.media_tokens)
        seconds = time.monotonic() - self._encoding_since - text_tokens * costs.prefill.value
        costs.encode.observe(max(seconds, 0), self._grant.plan.images)
        self._encoding_since = None

    @property
    def _is_awaited(self) -> bool:
        """Whether to share the prompt. After a reply of a few tokens, the others can have the slot itself."""
        return bool(self._grant.cuts_that(Action.SHARE)) and self._grant.job.max_tokens > FEW_TOKENS

    async def _share(self, prefill: Progress) -> None:
        lease = self._lease
        assert lease.read_back
        self._earlier = self._with_earlier(prefill)
        await lease.read_back.until_idle()
        lease.held = self._grant.content
        await lease.save(lease.reserve(lease.held))
        self._slots.events["shared_prefill"] += 1
        self._grant.cuts.clear()
        lease.enter(State.DECODE)

    def _so_far(self) -> Progress:
        assert self._earlier
        return self._of_whole_prompt(self._earlier)

    def _of_whole_prompt(self, progress: Progress) -> Progress:
        """A slice's end is not the prompt's, so its progress must never look done."""
        return replace(progress, total=max(self._grant.content.tokens, progress.total + 1))

    def _with_earlier(self, progress: Progress) -> Progress:
        earlier = self._earlier
        if not earlier:
            return progress
        evaluated_twice = max(earlier.processed - progress.cached, 0)
        cached = max(earlier.cached - evaluated_twice, 0)
        return replace(progress, cached=cached, milliseconds=earlier.milliseconds + progress.milliseconds)

    def _as_one(self, event: JSON) -> JSON:
        """Make the event count the earlier calls too."""
        if not self._earlier:
            return event
        if progress := Progress.of(event.get("prompt_progress")):
            event["prompt_progress"] |= self._with_earlier(progress).fields()
        if counts := Progress.of_timings(event.get("timings")):
            event["timings"] |= self._with_earlier(counts).timings()
        return event
