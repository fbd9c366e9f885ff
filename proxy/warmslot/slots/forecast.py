"""What the next turn's prompt will start with, how much of that its slot lacks, and where to cut the rest."""

import itertools
import re
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from warmslot.llamacpp.capabilities import Resume
from warmslot.pipeline.accumulator import held_text
from warmslot.pipeline.generation import Generation
from warmslot.prefix.prefix import Prefix
from warmslot.prompts.media import Media
from warmslot.prompts.model import ServedModel
from warmslot.prompts.renderer import boundary_in
from warmslot.scheduler.state import Action, Cut
from warmslot.slots.slices import MEDIA
from warmslot.slots.slot_manager import SlotManager
from warmslot.text import common_length

SLICE_SECONDS = 0.25
MIN_SLICE_TOKENS = 64
"""Smaller batches cost up to eight times more for each token."""
MAX_SLICE_TOKENS = 512
CHECKPOINTED_SLICE_TOKENS = 2048
"""Where each slice adds checkpoints, many would push out the one from which a regeneration resumes."""
LEAD_CHARS = 32
"""How a reply's start is tokenized depends on at most this much of the prompt's end."""

_WORD_END = re.compile(rb"(?<=\S) (?=\S)")


class Work(NamedTuple):
    target: Prefix

    cuts: list[Cut]
    """The last is the target's end."""


@dataclass
class Forecast:
    generation: Generation
    """The turn that has just ended."""

    held: Prefix
    """What that left in its slot."""

    model: ServedModel
    slots: SlotManager

    leads: MutableMapping[str, list[bytes]]
    """The tokens of the ends of recent prompts. Most prompts end alike, so this spares a call for each turn."""

    async def work(self) -> Work | None:
        """None if the slot holds the next turn's prefix as the tokenizer would split it."""
        turn = self.generation.turn
        text = await self.model.hooks.first("plan_prefill", str, turn=turn, model=self.model)
        if not text:
            return None
        right_chars = await self._first_difference(text)
        if right_chars is None:
            return None
        target = self.model.counts.content(turn.request, text)
        start = len(Media.of(turn.request.body).weighted(text[:right_chars]))
        costs = self.slots.costs
        if costs.capabilities.live is Resume.ANYWHERE:
            tokens = min(max(SLICE_SECONDS / costs.prefill.value, MIN_SLICE_TOKENS), MAX_SLICE_TOKENS)
        else:
            tokens = CHECKPOINTED_SLICE_TOKENS
            point = self.held.reusable_for(target, costs.capabilities.live)
            if point.length < start and right_chars < len(turn.prompt.history):
                self.slots.rewrites_turns = True
            matches = self.slots.scheduler.catalog.match(target, costs.capabilities.saved)
            if matches and matches[0].start.length > point.length:
                return None  # The next turn does better to restore a snapshot.
            start = min(start, point.length)
        tokens = in_batches(tokens, costs.capabilities.efficient_batch)
        ends = slice_ends(target.text, start, round(tokens / costs.tokens_per_byte.value))
        return Work(target, [Cut(end, Action.YIELD) for end in ends])

    def with_tail(self, evaluated: Prefix) -> Prefix:
        """The client may yet edit the reply, so that must not count as history, though it is now written as such."""
        history = self.held.history_length
        if self.held.shared_with(evaluated) < history:
            return evaluated
        return replace(evaluated, tail=len(evaluated.text) - history)

    async def _first_difference(self, text: str) -> int | None:
        """Where the slot's text or tokens part from those of `text`, in characters. None if they agree."""
        turn = self.generation.turn
        held = turn.prompt.text + held_text(turn.reply)
        shared = common_length(held, text)
        if shared > len(turn.prompt.text):
            resplit = await self._resplit_at()
            if resplit is not None:
                return min(shared, len(turn.prompt.text) + resplit)
        return shared if shared < min(len(held), len(text)) else None

    async def _resplit_at(self) -> int | None:
        """Where in the reply the model's own tokens part from the tokenizer's, if they do."""
        prompt = self.generation.turn.prompt
        reply = self.generation.turn.reply
        if not reply.raw:
            return None
        lead = (prompt.opening if prompt.opening.strip() else prompt.text)[-LEAD_CHARS:]
        sent = await self._tokens_of_lead(lead + boundary_in(self.generation.body, prompt))
        tokens = await self.model.tokenize(lead + reply.raw)
        if tokens[: len(sent)] != sent:
            return 0
        canonical = tokens[len(sent) :]
        # Parsers trim and hold back whitespace, so places are counted without it.
        ends = set(itertools.accumulate(len(_solid(token)) for token in canonical))
        solid = _solid(reply.raw.encode())
        place = 0
        for piece in self.generation.accumulator.pieces:
            written = _solid(piece.encode())
            found = solid.find(written, place)
            if found < 0:
                break
            place = found + len(written)
            if written and place not in ends:
                return found * len(reply.raw) // len(solid)
        end_tokens = 0 if reply.finish_reason == "length" else 1  # An end token is counted, but is not in the text.
        return None if reply.generated_tokens == len(canonical) + end_tokens else 0

    async def _tokens_of_lead(self, lead: str) -> list[bytes]:
        tokens = self.leads.get(lead)
        if tokens is None:
            tokens = await self.model.tokenize(lead)
            self.leads[lead] = tokens
        return tokens


def in_batches(tokens: float, batch: int) -> float:
    """A batch larger than any slice was chosen by the user, for hardware on which a smaller one is slow."""
    return batch * max(round(tokens / batch), 1) if batch > MAX_SLICE_TOKENS else tokens


def slice_ends(text: bytes, start: int, length: int) -> Iterator[int]:
    """Places about `length` bytes apart, from `start` to the text's end.

    A slice can't be interrupted, and an image takes far longer than its bytes suggest, so each slice has at most one.
    """
    images = [image for image in MEDIA.finditer(text) if image.end() > start]
    for number, image in enumerate(images):
        yield from _word_ends(text, start, image.start(), length)
        if number:
            yield image.start()
        start = image.end()
    yield from _word_ends(text, start, len(text), length)
    yield len(text)


def _word_ends(text: bytes, start: int, end: int, length: int) -> Iterator[int]:
    """Places about `length` bytes apart. They fall between words where they can, as tokens end there too."""
    while end - start > 1.5 * length:
        start += length
        if space := _WORD_END.search(text, start, start + length // 4):
            start = space.start()
        yield start


def _solid(text: bytes) -> bytes:
    return b"".join(text.split())
