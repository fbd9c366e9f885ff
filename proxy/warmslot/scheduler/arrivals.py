"""Which conversation is likely to come next, learnt from the order in which they have come. No I/O.

Conversations are known by their *rank*: 0 is the one that came last, 1 the one before it, and so on. Two chats that
take turns always come at rank 1, and three at rank 2. A chat whose title is asked for comes at rank 1 after a newcomer.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from warmslot.prefix.prefix import Prefix, Selector

MAX_CONVERSATIONS = 8
DECAY = 0.9
PRIOR_WEIGHT = 2
"""How many arrivals the first guess counts for."""


@dataclass(slots=True)
class _Conversation:
    content: Prefix

    awaits_tool: bool = False
    """Its last reply was a call, so it will be back."""


class _Situation(NamedTuple):
    """What the next arrival is taken to depend on."""

    rank: int | None
    """That of the last arrival. None for a newcomer."""

    is_handing_back: bool
    """The last conversation has given an answer while the one before it awaits a tool, as when a sub-agent ends."""

    def first_guess(self) -> dict[int, float]:
        if self.is_handing_back:
            return {0: 0.1, 1: 0.8}
        if self.rank is None:
            return {0: 0.4, 1: 0.5}
        if self.rank == 0:
            return {0: 0.8}
        return {0: 0.25, self.rank: 0.6}


class Arrivals:
    def __init__(self) -> None:
        self._recent: list[_Conversation] = []
        """By rank."""
        self._last_rank: int | None = None
        self._followers: defaultdict[_Situation, dict[int | None, float]] = defaultdict(dict)
        """Decaying counts of the ranks that came next."""

    def arrive(self, content: Prefix) -> None:
        rank = self._rank_of(content)
        if len(self._recent) > 1:  # Until there are two, no choice is being made.
            counts = self._followers[self._situation]
            for follower in counts:
                counts[follower] *= DECAY
            counts[rank] = counts.get(rank, 0) + 1
        if rank is not None:
            del self._recent[rank]
        self._recent.insert(0, _Conversation(content))
        del self._recent[MAX_CONVERSATIONS:]
        self._last_rank = rank

    def await_tool(self, content: Prefix) -> None:
        rank = self._rank_of(content)
        if rank is not None:
            self._recent[rank].awaits_tool = True

    def forget(self, which: Selector) -> None:
        self._recent = [one for one in self._recent if not which(one.content)]

    def likeliest(self) -> list[Prefix]:
        """The conversations' last prompts, the one that is most likely to come next first."""
        ranks = sorted(range(len(self._recent)), key=self._chance_at, reverse=True)
        return [self._recent[rank].content for rank in ranks]

    def chance(self, content: Prefix) -> float:
        """That this conversation comes next."""
        rank = self._rank_of(content)
        return 0.0 if rank is None else self._chance_at(rank)

    @property
    def _situation(self) -> _Situation:
        awaiting = [one.awaits_tool for one in self._recent[:2]]
        return _Situation(self._last_rank, is_handing_back=awaiting == [False, True])

    def _chance_at(self, rank: int) -> float:
        situation = self._situation
        counts = self._followers[situation]
        guess = situation.first_guess().get(rank, 0)
        return (counts.get(rank, 0) + PRIOR_WEIGHT * guess) / (sum(counts.values()) + PRIOR_WEIGHT)

    def _rank_of(self, content: Prefix) -> int | None:
        ranks = (rank for rank, one in enumerate(self._recent) if is_same_conversation(one.content, content))
        return next(ranks, None)


def is_same_conversation(earlier: Prefix, later: Prefix) -> bool:
    """Its next turn, or an edit. Many chats open with the same question, so most of the text must agree too."""
    if (earlier.scope, earlier.conversation_key) != (later.scope, later.conversation_key):
        return False
    return 2 * earlier.shared_with(later) >= earlier.history_length
