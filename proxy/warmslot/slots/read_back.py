"""Reading a slot after its reply: the text that the model really wrote, and whether the server did as it was told."""

import asyncio
import contextlib
from dataclasses import dataclass

from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.views import SlotView
from warmslot.pipeline.generation import Generation
from warmslot.prefix.media import TAG
from warmslot.scheduler.state import Plan
from warmslot.slots.slot_manager import SlotManager

POLL_SECONDS = 0.02


@dataclass
class ReadBack:
    slots: SlotManager
    plan: Plan
    client: Client
    generation: Generation

    async def run(self, context: int, *, may_shift: bool) -> bool:
        """Fill in the reply's `raw`. Returns whether the slot holds the prompt and the reply, with no context shift."""
        checks, turn, finished = self.slots.checks, self.generation.turn, self.generation.accumulator.finished
        reply = turn.reply
        is_whole = reply.prompt_tokens + reply.generated_tokens <= context
        is_in_doubt = may_shift and not finished
        checks.observe(Feature.PROGRESS, works=bool(self.generation.progress))
        if finished and turn.request.kind == "completion":
            reply.raw = reply.content
            if self.slots.pins:
                checks.observe(Feature.PINS, works=reply.extra.get("id_slot", self.plan.slot.id) == self.plan.slot.id)
                return is_whole
        try:
            view = await self.until_idle()
        except UpstreamError:
            checks.observe(Feature.SLOT_STATES, works=False)
            return is_whole and not is_in_doubt
        checks.observe(Feature.SLOT_STATES, works=True)
        if view and view.held is not None:
            self.generation.note_evaluated(view.held)
        if is_in_doubt:
            return is_whole and view is not None and self._is_unshifted(view, context)
        if finished and view and reply.raw is None and is_whole:
            self._check_prompt(view)
            is_readable = self.slots.costs.capabilities.has(Feature.RAW_REPLIES)
            if is_readable and view.reply_tokens(reply.prompt_tokens) == reply.generated_tokens:
                reply.raw = view.raw_reply
            checks.observe(Feature.RAW_REPLIES, works=reply.raw is not None)
        return is_whole

    async def raw_reply(self) -> tuple[str, int] | None:
        generation = self.generation
        prompt_tokens = generation.progress.total if generation.progress else generation.turn.reply.prompt_tokens
        with contextlib.suppress(RequestError):
            if (view := await self.until_idle()) and view.raw_reply is not None:
                return view.raw_reply, view.reply_tokens(prompt_tokens)
        return None

    async def until_idle(self) -> SlotView | None:
        """The server goes on for a moment after a stream is closed. None if the slot can't be seen."""
        slot = self.plan.slot
        while self.slots.costs.capabilities.has(Feature.SLOT_STATES):
            views = await self.client.slots()
            if self.slots.pins:
                if not views[slot.id].is_busy:
                    return views[slot.id]
            elif sum(view.is_busy for view in views) < len(slot.replica.jobs) or not slot.job:
                return next((view for view in views if not view.is_busy and self._is_ours(view)), None)
            await asyncio.sleep(POLL_SECONDS)
        return None

    def catch_up(self, views: list[SlotView]) -> bool:
        """Learn how many tokens a silent reply has. Returns whether there are new ones."""
        mine = [views[self.plan.slot.id]] if self.slots.pins else list(filter(self._is_ours, views))
        return len(mine) == 1 and mine[0].is_busy and self.generation.catch_up(mine[0].decoded, mine[0].written)

    def _is_unshifted(self, view: SlotView, context: int) -> bool:
        """The server goes on for an unknown number of tokens after a stream is closed, and counts no shifts."""
        request, progress = self.generation.turn.request, self.generation.progress
        if progress and request.max_tokens is not None and progress.total + request.max_tokens <= context:
            return True
        if view.held is None:
            return progress is not None and progress.total + view.decoded <= context
        most_discarded = max(request.body.get("n_discard") or 0, context // 2)
        return view.held + 1 < context - most_discarded

    def _is_ours(self, view: SlotView) -> bool:
        ending = "".join(TAG.split(self.generation.turn.prompt.text[-200:])[-1].split())[-100:]
        return view.prompt is not None and "".join(view.prompt[-400:].split()).endswith(ending)

    def _check_prompt(self, view: SlotView) -> None:
        if view.prompt is None:
            return
        checks, prompt, own = self.slots.checks, self.generation.turn.prompt, self.generation.own
        checks.observe(Feature.PINS, works=self._is_ours(view))
        if self._is_ours(view) and own != prompt:
            # Some tokenizers add spaces, and a start token.
            shown, ours, replaced = (text.replace(" ", "") for text in (view.prompt, prompt.text, own.text))
            checks.observe(Feature.EXACT_PROMPTS, works=shown.endswith(ours) or not shown.endswith(replaced))
