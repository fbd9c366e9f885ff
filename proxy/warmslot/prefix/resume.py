"""Resume points: the positions from which a slot or a snapshot can go on.

Plain attention can be cut at any token. A recurrent state or a sliding window can't, so it goes on only from its end,
or from a checkpoint: a copy of that state which the server made at an earlier position.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from warmslot.llamacpp.capabilities import Capabilities, Resume
from warmslot.llamacpp.views import Progress
from warmslot.prefix.prefix import START, Point, Prefix

OPENING_TOKENS = 8


def spaced_checkpoints(held: Prefix, start: Point, spacing: float) -> tuple[Point, ...]:
    """The checkpoints that are worth keeping when `held` goes on from `start`.

    The server drops the later ones itself. Of the earlier ones, each must save `spacing` tokens over the one before.
    """
    kept: list[Point] = []
    last = 0
    for point in held.checkpoints:
        if point == start or last + spacing <= point.tokens <= start.tokens:
            kept.append(point)
            last = point.tokens
    return tuple(kept)


def with_checkpoints_of(held: Prefix, prompt: Prefix) -> Prefix:
    """What a slot is sure to hold after `prompt`, for those who must decide meanwhile whether to wait for it."""
    shared = held.shared_with(prompt)
    return replace(prompt, checkpoints=tuple(point for point in held.checkpoints if point.length <= shared))


def after_prefill(
    held: Prefix | None, prompt: Prefix, progress: Sequence[Progress], capabilities: Capabilities
) -> Prefix:
    """What a slot holds once it has evaluated `prompt`, as its reports of `progress` tell.

    The server makes a checkpoint before each batch that ends within a micro-batch of the prompt's end, and drops the
    oldest when it has too many. It reports each batch, in tokens; their places in the text are estimates.
    """
    total = progress[0].total
    cached = progress[0].cached
    prompt = prompt.counted(total)
    if capabilities.live is not Resume.CHECKPOINTS:
        return prompt
    start = held.reusable_for(prompt, Resume.CHECKPOINTS) if held else START
    if start.tokens != cached:
        start = Point(min(len(prompt.text) * cached // total, held.shared_with(prompt) if held else 0), cached)

    def point(tokens: int) -> Point:
        length = start.length + (len(prompt.text) - start.length) * (tokens - cached) // (total - cached)
        # The last one is there for templates that rewrite their generation prompt.
        return Point(min(length, prompt.history_length) if total - tokens <= OPENING_TOKENS else length, tokens)

    batches = itertools.pairwise(sorted({cached, *(one.processed for one in progress if one.processed > cached)}))
    made = [point(begin) for begin, end in batches if begin and total - end < capabilities.micro_batch]
    kept = [one for one in held.checkpoints if one.tokens <= cached] if held else []
    checkpoints = (*kept, *made)[-max(capabilities.max_checkpoints - 1, 1) :]
    slack_left = max(held.slack - (held.tokens - cached), 0) if held and cached else 0
    slack = min(slack_left + total - cached, capabilities.window_slack)
    return replace(prompt, checkpoints=checkpoints, slack=slack)
