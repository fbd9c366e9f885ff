"""What to evaluate in the idle time after a turn, and in what slices."""

import itertools
import re
from collections.abc import Iterator

from warmslot.llamacpp.capabilities import Resume
from warmslot.pipeline.accumulator import held_text
from warmslot.pipeline.generation import Generation
from warmslot.prefix.media import TAG
from warmslot.prefix.prefix import Prefix
from warmslot.prompts.media import Media
from warmslot.prompts.model import ServedModel
from warmslot.prompts.renderer import boundary_in
from warmslot.scheduler.queue import Scheduler
from warmslot.slots.prefill import Slice
from warmslot.text import common_length

SLICE_SECONDS = 0.25
MIN_SLICE_TOKENS = 64
"""Smaller batches cost up to eight times more for each token."""
MAX_SLICE_TOKENS = 512
CHECKPOINTED_SLICE_TOKENS = 2048
"""Where each slice adds checkpoints, many would push out the one from which a regeneration resumes."""

_WORD_END = re.compile(r"(?<=\S) (?=\S)")


async def plan_slices(
    generation: Generation, slot: Prefix, model: ServedModel, scheduler: Scheduler
) -> Iterator[Slice]:
    """Nothing, if the slot holds the next turn's prefix as the tokenizer would split it."""
    turn = generation.turn
    request, reply = turn.request, turn.reply
    target = await model.hooks.first("plan_prefill", str, turn=turn, model=model)
    if not target:
        return iter(())
    held = turn.prompt.text + held_text(reply)
    start = common_length(held, target)
    if start > len(turn.prompt.text) and (resplit := await _resplit_at(generation, model)) is not None:
        start = min(start, resplit)
    elif start >= min(len(held), len(target)):
        return iter(())

    costs, media = scheduler.costs, Media.of(request.body)
    tokens = min(max(SLICE_SECONDS / costs.prefill.value, MIN_SLICE_TOKENS), MAX_SLICE_TOKENS)
    if (resume := costs.capabilities.live) is not Resume.ANYWHERE:
        wanted = model.counts.content(request, target)
        point, tokens = slot.reusable_for(wanted, resume), CHECKPOINTED_SLICE_TOKENS
        scheduler.rewrites_turns |= point.length < start < len(turn.prompt.history)
        if scheduler.saved_length(wanted) > point.length:
            return iter(())  # The next turn does better to restore a snapshot.
        start = min(start, point.length)
    ends = set(slice_ends(target, start, round(tokens / costs.tokens_per_byte.value)))
    # A slice can't be interrupted, and an image takes far longer than its tag's length suggests.
    ends |= {tag.start() for tag in itertools.islice(TAG.finditer(target, max(start - 64, 0)), 1, None)}
    return (
        Slice(media.native_prompt(target[:end], model.renderer.marker), model.counts.content(request, target[:end]))
        for end in sorted(ends)
        if end > start or end == len(target)
    )


def slice_ends(text: str, start: int, length: int) -> Iterator[int]:
    """Cuts about `length` apart. They fall between words where they can, as tokens end there too."""
    while len(text) - start > 1.5 * length:
        boundary = _WORD_END.search(text, start + length, start + length + length // 4)
        start = boundary.start() if boundary else start + length
        for tag in TAG.finditer(text, max(start - 64, 0), start + 64):
            start = tag.end() if tag.start() < start < tag.end() else start
        yield start
    yield len(text)


async def _resplit_at(generation: Generation, model: ServedModel) -> int | None:
    """Where in the slot's text the model's own tokens part from the tokenizer's, if they do."""
    turn, pieces = generation.turn, generation.accumulator.pieces
    reply, prompt = turn.reply, turn.prompt.text
    if not reply.raw:
        return None
    lead = prompt[-32:]
    sent = await model.tokenize(lead + boundary_in(generation.body, turn.prompt))
    before, tokens = len(sent), await model.tokenize(lead + reply.raw)
    if tokens[:before] != sent:
        return len(prompt)
    # Parsers trim and hold back whitespace, so places are counted without it.
    canonical = set(itertools.accumulate(len(b"".join(token.split())) for token in tokens[before:]))
    solid = b"".join(reply.raw.encode().split())
    place = 0
    for piece in filter(None, (b"".join(piece.encode().split()) for piece in pieces)):
        if (found := solid.find(piece, place)) < 0:
            break
        place = found + len(piece)
        if place not in canonical:
            return len(prompt) + found * len(reply.raw) // len(solid)
    # An end token is counted, but is not in the text.
    surplus = reply.generated_tokens - (len(tokens) - before) - (reply.finish_reason != "length")
    return len(prompt) if surplus else None
