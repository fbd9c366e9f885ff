"""Filling up a batch that is too small for the server's fast path.

On a CPU, flash attention has a tiled kernel for batches of 64 tokens or more. In a build without vector
instructions the other kernel is so slow that a turn of 52 tokens takes nine times as long as one of 64. So such
a turn is evaluated with filler after it, which the request proper then drops from the slot. The count is made
exact where it can be: 65 tokens are two tiles, and take nearly as long as 128.
"""

from dataclasses import dataclass

FULL_BATCH = 64
MIN_SAVING_SECONDS = 0.5
SUSPECTED_PENALTY = 8
SUSPECTED_CONTEXT = 1000
FILLER = 0
"""A token that every vocabulary has."""


def has_room_for_filler(tokens: int, context: int) -> bool:
    """`tokens` is an estimate, so room is left to spare."""
    return tokens + 4 * FULL_BATCH < context * 0.95


@dataclass(slots=True, kw_only=True)
class Padding:
    enabled: bool = False

    suspected: bool = False
    """Whether the build is known to be slow, so that no turn need suffer to show it."""

    micro_batch: int = 512
    _token_seconds: float | None = None
    _context: int = SUSPECTED_CONTEXT

    def observe(self, seconds: float, tokens: int, context: int) -> None:
        """A small batch that went unpadded. A much shorter context says little about a long one."""
        if 2 * context >= self._context or (self._token_seconds is None and not self.suspected):
            self._token_seconds, self._context = seconds / tokens, context

    def may_pay(self, context: int, prefill_seconds: float) -> bool:
        return self.tokens_for(FULL_BATCH - 1, context, prefill_seconds) > 0

    def tokens_for(self, new_tokens: int, context: int, prefill_seconds: float, *, is_alone: bool = True) -> int:
        """How much filler to add to at least `new_tokens`. `prefill_seconds` is a token's cost in a full batch."""
        if not self.enabled or self.micro_batch <= FULL_BATCH:
            return 0
        last_batch = new_tokens % self.micro_batch
        # The server evaluates a prompt's first token apart, with the tokens that other slots are generating.
        full = FULL_BATCH + (not is_alone)
        slow = self._token_seconds or SUSPECTED_PENALTY * prefill_seconds * self.suspected
        slow *= min(context / self._context, 1)
        # The request proper evaluates its last token again, the slow way.
        saving = (last_batch - 1) * slow - FULL_BATCH * prefill_seconds
        return full - last_batch if last_batch < full and saving > MIN_SAVING_SECONDS else 0
