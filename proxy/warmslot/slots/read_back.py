"""Reading a slot after its reply: the text that the model really wrote, and whether the server did as it was told."""

import asyncio
import contextlib
from dataclasses import dataclass

from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import UpstreamError
from warmslot.llamacpp.views import SlotView
from warmslot.pipeline.accumulator import held_text
from warmslot.pipeline.generation import Generation
from warmslot.prefix.media import TAG
from warmslot.prefix.prefix import Prefix
from warmslot.scheduler.state import Slot
from warmslot.slots.slot_manager import SlotManager

POLL_SECONDS = 0.02


@dataclass
class ReadBack:
    slots: SlotManager
    slot: Slot
    client: Client
    generation: Generation

    async def run(self, context: int) -> bool:
        """Fill in the reply's `raw`. Returns whether the slot holds the prompt and the reply, with no context shift."""
        checks = self.slots.checks
        generation = self.generation
        reply = generation.turn.reply
        is_finished = generation.accumulator.finished
        fits = reply.prompt_tokens + reply.generated_tokens <= context
        may_have_shifted = self.slots.launched.shifts_context and not is_finished
        checks.observe(Feature.PROGRESS, works=bool(generation.progress))
        if is_finished and generation.turn.request.kind == "completion":
            reply.raw = reply.content
            if self.slots.sends_slot_ids:
                checks.observe(Feature.SLOT_IDS, works=reply.extra.get("id_slot", self.slot.id) == self.slot.id)
                return fits
        try:
            view = await self.until_idle()
        except UpstreamError:
            checks.observe(Feature.SLOT_STATES, works=False)
            view = None
        else:
            checks.observe(Feature.SLOT_STATES, works=True)
        if not view:
            return fits and not may_have_shifted
        if view.held is not None:
            generation.note_evaluated(view.held)
        if may_have_shifted:
            return fits and self._is_unshifted(view, context)
        if is_finished and fits and reply.raw is None:
            self._check_prompt(view)
            self._read_raw_reply(view)
        return fits

    def with_reply(self, prompt: Prefix) -> Prefix:
        """What the slot holds after the reply, whose last token was sampled, but never evaluated."""
        reply = self.generation.turn.reply
        pieces = self.generation.accumulator.pieces
        text = held_text(reply)
        if pieces and reply.finish_reason == "length":  # Otherwise that token is an end token, which has no text.
            text = text.removesuffix(pieces[-1])
        earlier = self.generation.transcript  # The prompt of a resumed reply ends with its earlier parts.
        tokens = max(reply.generated_tokens - earlier.tokens - 1, 0)
        return prompt.extended(text.removeprefix(earlier.raw).encode(), tokens)

    async def raw_reply(self) -> tuple[str, int] | None:
        progress = self.generation.progress
        prompt_tokens = progress.total if progress else self.generation.turn.reply.prompt_tokens
        with contextlib.suppress(RequestError):
            view = await self.until_idle()
            if view and view.raw_reply is not None:
                return view.raw_reply, view.reply_tokens(prompt_tokens)
        return None

    async def until_idle(self) -> SlotView | None:
        """The server goes on for a moment after a stream is closed. None if the slot can't be seen."""
        slot = self.slot
        while self.slots.costs.capabilities.has(Feature.SLOT_STATES):
            views = await self.client.slots()
            if self.slots.sends_slot_ids:
                if not views[slot.id].is_busy:
                    return self.generation.transcript.whole(views[slot.id])
            elif sum(view.is_busy for view in views) < len(slot.replica.grants) or not slot.grant:
                return next((view for view in views if not view.is_busy and self._is_ours(view)), None)
            await asyncio.sleep(POLL_SECONDS)
        return None

    def catch_up(self, views: list[SlotView]) -> bool:
        """Learn how many tokens a silent reply has. Returns whether there are new ones."""
        ours = [views[self.slot.id]] if self.slots.sends_slot_ids else list(filter(self._is_ours, views))
        if len(ours) != 1 or not ours[0].is_busy:
            return False
        view = self.generation.transcript.whole(ours[0])
        return self.generation.catch_up(view.decoded, view.written)

    def _read_raw_reply(self, view: SlotView) -> None:
        reply = self.generation.turn.reply
        is_this_reply = view.reply_tokens(reply.prompt_tokens) == reply.generated_tokens
        if is_this_reply and self.slots.costs.capabilities.has(Feature.RAW_REPLIES):
            reply.raw = view.raw_reply
        self.slots.checks.observe(Feature.RAW_REPLIES, works=reply.raw is not None)
        if not self.generation.transcript.is_exact:
            reply.raw = None

    def _is_unshifted(self, view: SlotView, context: int) -> bool:
        """The server goes on for an unknown number of tokens after a stream is closed, and counts no shifts."""
        request = self.generation.turn.request
        progress = self.generation.progress
        if progress and request.max_tokens is not None and progress.total + request.max_tokens <= context:
            return True
        if view.held is None:
            return progress is not None and progress.total + view.decoded <= context
        most_discarded = max(request.body.get("n_discard") or 0, context // 2)
        return view.held + 1 < context - most_discarded

    def _is_ours(self, view: SlotView) -> bool:
        """Whether the slot's prompt ends as ours does. The server shows no images, and tokenizers add spaces."""
        if view.prompt is None:
            return False
        after_images = TAG.split(self.generation.turn.prompt.text[-200:])[-1]
        ending = "".join(after_images.split())[-100:]
        shown = "".join(view.prompt[-400:].split())
        return shown.endswith(ending)

    def _check_prompt(self, view: SlotView) -> None:
        """Whether the request ran in its slot, on the text that we sent in place of the template's own."""
        if view.prompt is None:
            return
        is_ours = self._is_ours(view)
        self.slots.checks.observe(Feature.SLOT_IDS, works=is_ours)
        turn = self.generation.turn
        own = self.generation.own
        lacks_messages = len(self.generation.body.get("messages", ())) < len(turn.request.body.get("messages", ()))
        if not is_ours or (own == turn.prompt and not lacks_messages):
            return
        # Some tokenizers add spaces, and a start token.
        shown = view.prompt.replace(" ", "")
        sent = TAG.sub("", turn.prompt.text).replace(" ", "")
        if lacks_messages:
            works = 2 * len(shown) > len(sent)  # Rendered from the messages alone, it would have no history.
        else:
            works = shown.endswith(sent) or not shown.endswith(own.text.replace(" ", ""))
        self.slots.checks.observe(Feature.EXACT_PROMPTS, works=works)
