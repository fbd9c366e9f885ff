"""One request's miss: how many tokens it lost, and to what."""

import asyncio
import functools
from dataclasses import dataclass, replace

from warmslot.cache.shared.fetching import Shortfall
from warmslot.observability.highlights import rejoining
from warmslot.observability.misses.changes import Cause
from warmslot.observability.misses.losses import Losses
from warmslot.observability.misses.near_copies import Held, NearCopy, nearest_copy
from warmslot.observability.misses.remedies import to_paste, with_plugins_remedy
from warmslot.observability.misses.turns import PastTurn
from warmslot.plugin import JSON, Change, Miss, Turn
from warmslot.prefix.media import TAG, WEIGHT
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.state import Grant
from warmslot.text import common_length

SLACK_TOKENS = 3
"""The tokens beside a join may split anew."""
CHANCE_TOKENS = 48
"""Unrelated prompts share this much by chance, and by their template's markup."""
TRIAL_TOKENS = 16
"""A smaller miss is not worth trying settings on."""
QUOTED_BEFORE = 120
QUOTED_AFTER = 240
CHANGE_REACH = 2000
"""How many characters are searched for the end of a change."""


@dataclass(frozen=True, slots=True)
class Known:
    """What a request could have started from, when it got its slot."""

    past: PastTurn | None
    """The turn that starts most like it."""

    shared: int
    """The bytes that it shares with that turn."""

    is_extended: bool
    """Whether those are all that the turn left."""

    held: list[Held]


@dataclass(kw_only=True)
class Inquiry:
    turn: Turn
    asked: JSON
    grant: Grant
    restored: bool
    known: Known
    model: ServedModel
    losses: Losses
    may_quote: bool
    shortfall: Shortfall | None = None

    async def miss(self) -> Miss | None:
        """Lost state accounts for tokens up to the point where the prompt parts, and a change for those after it."""
        lost = await self._lost_tokens()
        if self.shortfall and (unfetched := self._unfetched_tokens(self.shortfall)) > max(lost, CHANCE_TOKENS):
            return Miss("shared", unfetched, self.shortfall.detail, "run `warmslot doctor`, which tries the store")
        copy = await self._near_copy()
        changed = await self._changed_tokens(copy, lost) if copy else 0
        if copy and changed > lost:
            miss = replace(await self._changed_text(copy, changed), tokens=lost + changed)
            return miss if self.may_quote else miss.unquoted()
        if lost <= (SLACK_TOKENS if self.known.is_extended or changed else CHANCE_TOKENS):
            return None
        cause = self._lost_state()
        return Miss(cause.word, lost + changed, cause.detail, cause.remedy)

    def _unfetched_tokens(self, shortfall: Shortfall) -> int:
        """With no word from the store: a chat that has replies, and is unknown here, was evaluated elsewhere."""
        reply = self.turn.reply
        evaluated = reply.prompt_tokens - reply.cached_tokens
        if shortfall.tokens is not None:
            return min(shortfall.tokens, evaluated)
        past = self.known.past
        is_known = past and past.content.conversation_key == self.grant.content.conversation_key
        has_replies = any(message["role"] == "assistant" for message in self.turn.request.messages[:-1])
        return evaluated if has_replies and not is_known and 2 * evaluated > reply.prompt_tokens else 0

    @functools.cached_property
    def _holder(self) -> tuple[int, Held | None]:
        """The held text that starts most like the prompt, with the bytes shared."""
        pairs = ((held.content.shared_with(self.grant.content), held) for held in self.known.held)
        return max(pairs, key=lambda pair: pair[0], default=(0, None))

    @property
    def _shared(self) -> int:
        return max(self.known.shared, self._holder[0])

    @property
    def _reused(self) -> float:
        """The part of the planned tokens that the server reused. The plan's are an estimate."""
        planned = min(self.grant.plan.reused, self.grant.plan.start.tokens)
        return min(self.turn.reply.cached_tokens / planned, 1) if planned else 1

    async def _lost_tokens(self) -> int:
        reply = self.turn.reply
        past = self.known.past
        most = reply.prompt_tokens
        if not self._shared:
            return 0
        if past and self.known.is_extended and self._shared == self.known.shared:
            most = min(most, past.content.tokens)
        elif self.grant.plan.start.length >= self._shared and self._reused > 0.75:
            return 0
        if most - reply.cached_tokens <= SLACK_TOKENS:
            return 0
        # Tokens a byte vary too much along a prompt for an estimate to tell a loss from none.
        start = self.grant.content.text[: self._shared]
        rest = self.grant.content.text[self._shared :]
        if len(start) <= len(rest):
            tokens = await self._count(start, add_special=True)
        else:
            tokens = reply.prompt_tokens - await self._count(rest)
        return max(min(most, tokens) - reply.cached_tokens, 0)

    async def _changed_tokens(self, copy: NearCopy, lost: int) -> int:
        reply = self.turn.reply
        changed = min(await self._count(copy.rejoined), reply.prompt_tokens - reply.cached_tokens - lost)
        return changed if changed > (SLACK_TOKENS if copy.is_own else CHANCE_TOKENS) else 0

    async def _near_copy(self) -> NearCopy | None:
        if self.known.is_extended or self.grant.job.no_cache or not self.known.held:
            return None
        start = max(self._shared, self.grant.plan.start.length)  # With `--cache-reuse`, a plan reaches beyond a change.
        return await asyncio.to_thread(nearest_copy, self.grant.content, self.asked, start, self.known.held)

    async def _count(self, text: bytes, *, add_special: bool = False) -> int:
        content = self.grant.content
        if self.turn.request.kind == "completion" and isinstance(self.turn.request.body["prompt"], list):
            return content.tokens * len(text) // len(content.text)  # Token ids have no text to count.
        words = _readable(text)
        tags = TAG.findall(words) if content.media_tokens else []
        answer = await self.model.post("/tokenize", {"content": TAG.sub("", words), "add_special": add_special})
        return len(answer["tokens"]) + self.model.counts.media.of(content.owner, tags).total

    def _lost_state(self) -> Cause:
        plan = self.grant.plan
        past = self.known.past
        length, holder = self._holder
        if self.grant.job.no_cache:
            return Cause("requested", "the request has `cache_prompt: false`", "leave `cache_prompt` out")
        if plan.source and not self.restored:
            return Cause("snapshot", "its snapshot was damaged or refused", "check the disk of `state_dir`")
        if past and self._is_resplit(past):
            return Cause("tokenizer", "the model split its reply into unusual tokens")
        gone = self.known.shared - length
        unused = length - plan.start.length * self._reused
        if past and gone > max(unused, 0):
            return self.losses.of_gone_state(past)
        assert holder  # Some text shares a start with the prompt, or nothing would have been lost.
        return self.losses.of_held_state(self.grant.job, plan, holder, self._reused)

    def _is_resplit(self, past: PastTurn) -> bool:
        """Whether the slot held all the text, and the server reused only the prompt."""
        reusable = past.prompt_tokens - 2 * SLACK_TOKENS - len(self.turn.prompt.opening)
        is_planned = self.known.is_extended and self.grant.plan.start.length >= self.known.shared
        return is_planned and past.content.tokens > past.prompt_tokens and self.turn.reply.cached_tokens >= reusable

    async def _changed_text(self, copy: NearCopy, tokens: int) -> Miss:
        request = self.turn.request
        shared = copy.held.shared_with(self.grant.content)
        if copy.chats:
            cause = copy.chats.cause(keeps_history=shared >= copy.held.history_length)
        else:
            place = self.grant.content.tokens_in(shared)
            cause = Cause("prompt", f"the prompt changed about {place} tokens from its start")
        is_mendable = cause.is_cosmetic and (cause.word != "template" or self.model.exact_prompts)
        if is_mendable and "canonicalize" not in self.model.hooks:
            cause = cause._replace(remedy=f"set {to_paste({'plugins': {'canonicalize': True}})}")
        held = _readable(copy.held.text)
        texts = _parting(held, self.turn.prompt.text) if self.may_quote else None
        miss = Miss(cause.word, tokens, cause.detail, cause.remedy, texts)
        if not copy.chats or tokens < TRIAL_TOKENS:
            return miss
        change = Change(
            earlier=replace(request, body=copy.chats.earlier, notes={}, pinned=[], state={}),
            later=replace(request, body=self.asked, notes={}, pinned=[]),
            held=held,
            prompt=self.turn.prompt,
            cause=cause.word,
            missed_chars=len(copy.rejoined),
            may_quote=self.may_quote,
        )
        return await with_plugins_remedy(miss, change, self.model)


def _readable(text: bytes) -> str:
    return text.replace(WEIGHT, b"").decode(errors="ignore")


def _parting(old: str, new: str) -> tuple[str, str, str]:
    at = common_length(old, new)
    before = old[max(at - QUOTED_BEFORE, 0) : at]
    old = old[at : at + CHANGE_REACH]
    new = new[at : at + CHANGE_REACH]
    old_end, new_end = rejoining(old, new)
    return before, _quoted(old, old_end), _quoted(new, new_end)


def _quoted(text: str, change_end: int) -> str:
    """A long change is cut short, so that the text in which both go on is seen too."""
    most = QUOTED_AFTER * 2 // 3
    if change_end > most:
        text = f"{text[:most]}…{text[change_end:]}"
    return text[:QUOTED_AFTER]
