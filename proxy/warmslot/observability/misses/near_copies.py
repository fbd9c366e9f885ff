"""Finding the held text that a prompt is a changed copy of."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmslot.observability.misses.alignment import Strictness, likeness, rejoined
from warmslot.observability.misses.changes import Chats
from warmslot.observability.misses.turns import PastTurn
from warmslot.plugin import JSON
from warmslot.prefix.media import TAG, WEIGHT
from warmslot.prefix.prefix import Prefix

ALIGNED = 4
"""How many of the likeliest texts are compared in full."""
SAME_CONVERSATION = Strictness(shortest=24, gap_cost=0.1)
ANY_OTHER = Strictness(shortest=64, gap_cost=0.5)

_MEDIA = re.compile(b"(%b)%b" % (TAG.pattern.encode(), WEIGHT))


class Held(NamedTuple):
    content: Prefix

    past: PastTurn | None
    """None for a shared prompt, and for a snapshot that is older than the turns remembered."""


@dataclass(frozen=True, slots=True)
class NearCopy:
    held: Prefix
    chats: Chats | None
    is_own: bool

    rejoined: bytes
    """What the prompt shares with it after they part, beyond the longest start that any known text offers."""


def nearest_copy(prompt: Prefix, asked: JSON, known: int, texts: Sequence[Held]) -> NearCopy | None:
    """`known` bytes of the prompt are the start of some known text. Among equals, the first of `texts` wins."""
    new = _comparable(prompt)

    def promise(held: Held) -> tuple[int, int]:
        return likeness(_comparable(held.content), new, known), held.content.shared_with(prompt)

    # A change near the end leaves too little to probe, but there the longest common start finds the copy.
    closest = max(texts, key=lambda held: held.content.shared_with(prompt))
    likeliest = dict.fromkeys([*heapq.nlargest(ALIGNED, texts, key=promise), closest])
    copies = [copy for held in likeliest if (copy := _compared(held, prompt, new, asked, known))]
    # Of those that would have saved about as much, the one that parts last shows the change that mattered.
    enough = 0.8 * max((len(copy.rejoined) for copy in copies), default=0) - ANY_OTHER.shortest
    good = (copy for copy in copies if len(copy.rejoined) >= enough)
    return max(good, key=lambda copy: (copy.held.shared_with(prompt), len(copy.rejoined)), default=None)


def _compared(held: Held, prompt: Prefix, new: bytes, asked: JSON, known: int) -> NearCopy | None:
    chats = _chats(held.past, asked) if held.past else None
    if chats and chats.is_side_request:
        return None
    is_own = bool(chats and chats.goes_on(opens_alike=held.content.conversation_key == prompt.conversation_key))
    runs = rejoined(_comparable(held.content), new, SAME_CONVERSATION if is_own else ANY_OTHER)
    text = b"".join(prompt.text[max(run.start, known) : run.stop] for run in runs)
    return NearCopy(held.content, chats, is_own, text) if text else None


def _chats(past: PastTurn, asked: JSON) -> Chats | None:
    """None if either request is a raw completion."""
    earlier, reply = past.decode()
    return Chats(earlier, reply, asked) if earlier["messages"] and asked["messages"] else None


def _comparable(content: Prefix) -> bytes:
    """Of the same length, but with each image's padding made of its own digest, so that two images never match."""
    if not content.media_tokens:
        return content.text
    return _MEDIA.sub(lambda found: found[1] + (found[1][9:41] * len(WEIGHT))[: len(WEIGHT)], content.text)
