"""Saying why tokens that had been evaluated once were evaluated again."""

import contextlib
import itertools
import operator
import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import orjson
from cachetools import LRUCache
from xxhash import xxh3_64, xxh3_64_intdigest

from warmslot.pipeline.accumulator import held_text
from warmslot.plugin import Message, Miss, Model, Turn, reasoning_of, text_of
from warmslot.scheduler.state import Job, Plan
from warmslot.text import common_length

MAX_LOOKALIKES = 16
MAX_BYTES = 16 * 1024**2
QUOTED_BEFORE, QUOTED_AFTER = 120, 240
RECENT = 4
SLACK_TOKENS = 3
"""The tokens beside a join may split anew."""
_TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "tool_choice", "response_format")
_SHOWN_REASONING = re.compile(r"\s*<(think[\w-]*)>.*?</\1>", re.DOTALL)
"""Some clients put the reasoning in front of the reply, in tags of their own."""
_PAUSE = "a longer pause between turns lets `canonicalize` prefill it"

_Cause: TypeAlias = tuple[str, str, str]
"""A miss's word, its detail and its remedy."""


def _digest(value: Any) -> int:
    return xxh3_64_intdigest(orjson.dumps(value))


def _said(text: str, role: str) -> int:
    return xxh3_64_intdigest(text.encode(), hash(role))


def _visible(message: Message) -> int:
    """A digest that survives what clients commonly do to a message."""
    text = text_of(message)
    shown = _SHOWN_REASONING.match(text)
    said = _said(text[shown.end() if shown else 0 :].strip(), message["role"])
    calls = message.get("tool_calls")
    return _digest([said, [call["function"]["name"] for call in calls]]) if calls else said


def _exact(message: Message) -> int:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    media = [part for part in parts if part["type"] != "text"]
    said, rest = _said(text_of(message), message["role"]), [reasoning_of(message), calls, media]
    return _digest([said, *rest]) if any(rest) else said


class _Start(NamedTuple):
    """The start of a slot's text, told by its digest."""

    length: int
    digest: int

    def begins(self, text: bytes) -> bool:
        return xxh3_64_intdigest(memoryview(text)[: self.length]) == self.digest


@dataclass(slots=True)
class _Summary:
    """A turn. Its text is kept only where the operator allows that."""

    messages: "array[int]"
    reply: int
    visible_reply: int
    tools: dict[str, int]
    options: int
    history: _Start
    whole: _Start
    prompt_tokens: int
    tokens: int
    reasoning_tokens: int
    text: str = ""

    @property
    def size(self) -> int:
        return 600 + 8 * len(self.messages) + 100 * len(self.tools) + len(self.text)

    @classmethod
    def of(cls, turn: Turn, text: bytes, *, quotes: bool) -> Self:
        """`text` is the prompt as its slot holds it."""
        body, reply, message = turn.request.body, turn.reply, turn.reply.message
        raw = held_text(reply)
        length, rest = len(text) - len(turn.prompt.opening.encode()), (turn.prompt.opening + raw).encode()
        digest = xxh3_64(memoryview(text)[:length])
        history = _Start(length, digest.intdigest())
        digest.update(rest)
        return cls(
            messages=array("Q", map(_exact, turn.request.messages)),
            reply=_exact(message),
            visible_reply=_visible(message),
            tools={tool["function"]["name"]: _digest(tool) for tool in body.get("tools") or ()},
            options=_digest(list(map(body.get, _TEMPLATE_FIELDS))),
            history=history,
            whole=_Start(length + len(rest), digest.intdigest()),
            prompt_tokens=reply.prompt_tokens,
            tokens=reply.prompt_tokens + max(reply.generated_tokens - 1, 0),  # The last is never evaluated.
            reasoning_tokens=reply.generated_tokens * len(reply.reasoning) // max(len(raw), 1),
            text=turn.prompt.text + raw if quotes else "",
        )


class MissAnalyzer:
    """Recent turns, each found again by its reply or by the message that it answered."""

    def __init__(self) -> None:
        self._turns: LRUCache[tuple[str, int | str], list[_Summary]] = LRUCache(
            MAX_BYTES, getsizeof=lambda summaries: sum(summary.size for summary in summaries)
        )

    def explain(
        self, turn: Turn, job: Job, plan: Plan, model: Model, *, restored: bool, quotes: bool
    ) -> tuple[Miss | None, Callable[[int], None]]:
        """Also returns what to call with the slot's new length, after an idle prefill."""
        request, summary = turn.request, _Summary.of(turn, job.content.text, quotes=quotes)
        keys: list[int | str] = [job.content.conversation_key]
        if request.kind == "chat":
            keys = [summary.visible_reply, _visible(request.messages[-1])]
        previous = self._turn_before(summary, turn) or self._likeliest(summary, turn, keys)
        for key in keys:
            self._keep((request.scope, key), summary)

        def prefilled(tokens: int) -> None:
            summary.tokens, summary.reasoning_tokens = tokens, 0

        if not previous:
            return None, prefilled
        return _diagnose(previous, summary, turn, job, model, _lost_state(job, plan, restored, previous)), prefilled

    def _turn_before(self, later: _Summary, turn: Turn) -> _Summary | None:
        """Nearly always, a turn's messages and reply all come back, with one more message."""
        if len(later.messages) <= 2:
            return None
        head, reply = later.messages[:-2], later.messages[-2]
        for earlier in reversed(self._turns.get((turn.request.scope, _visible(turn.request.messages[-2])), ())):
            if earlier.reply == reply and earlier.messages == head:
                return earlier
        return None

    def _likeliest(self, later: _Summary, turn: Turn, keys: list[int | str]) -> _Summary | None:
        """The turn that this one goes on from, or asks again."""
        scope, messages = turn.request.scope, turn.request.messages
        if messages:
            replies = (message for message in reversed(messages) if message["role"] == "assistant")
            keys = [*map(_visible, [*messages[-RECENT:], *itertools.islice(replies, RECENT)])]
        found = [earlier for key in dict.fromkeys(keys) for earlier in self._turns.get((scope, key), ())]
        ranked = sorted(found, key=lambda earlier: _likeness(earlier, later))
        return next((earlier for earlier in reversed(ranked) if _is_related(earlier, later, turn)), None)

    def _keep(self, key: tuple[str, int | str], summary: _Summary) -> None:
        with contextlib.suppress(ValueError):  # They are larger than the whole cache.
            self._turns[key] = [*self._turns.get(key, ()), summary][-MAX_LOOKALIKES:]


def _likeness(earlier: _Summary, later: _Summary) -> tuple[int, int]:
    same = sum(map(operator.eq, earlier.messages, later.messages))
    return same - (len(earlier.messages) > len(later.messages)), len(earlier.messages)


def _is_related(earlier: _Summary, later: _Summary, turn: Turn) -> bool:
    """Whether the later request goes on from the earlier one, or asks it again."""
    count, messages = len(earlier.messages), turn.request.messages
    if len(messages) <= count:
        return earlier.messages == later.messages
    if count and earlier.messages[-1] in later.messages and messages[count]["role"] == "assistant":
        return True
    replies = (message for message in messages[-count - RECENT :] if message["role"] == "assistant")
    return any(_visible(reply) == earlier.visible_reply for reply in replies)


def _diagnose(earlier: _Summary, later: _Summary, turn: Turn, job: Job, model: Model, lost: _Cause) -> Miss | None:
    reply, text = turn.reply, job.content.text
    if max(earlier.tokens, earlier.prompt_tokens) - reply.cached_tokens <= SLACK_TOKENS:
        return None
    extends = earlier.whole.begins(text)
    goes_on = extends or len(later.messages) > len(earlier.messages)
    expected = earlier.tokens - (0 if extends else earlier.reasoning_tokens) if goes_on else earlier.prompt_tokens
    tokens = min(expected, reply.prompt_tokens) - reply.cached_tokens
    if tokens <= SLACK_TOKENS:
        return None
    keeps_prompt = earlier.history.begins(text)
    if job.no_cache:
        cause = "requested", "the request has `cache_prompt: false`", "leave `cache_prompt` out"
    elif keeps_prompt and reply.cached_tokens < earlier.prompt_tokens - 2 * SLACK_TOKENS - len(turn.prompt.opening):
        cause = lost
    elif extends:
        cause = "tokenizer", "the model split its reply into unusual tokens", _PAUSE
    else:
        cause = _changed(earlier, later, turn) or _template_rule(earlier, keeps_prompt, model)
    return Miss(cause[0], tokens, cause[1], cause[2], _parting(earlier.text, turn.prompt.text) if later.text else None)


def _parting(old: str, new: str) -> tuple[str, str, str] | None:
    at = common_length(old, new)
    if at == min(len(old), len(new)):
        return None
    return old[max(at - QUOTED_BEFORE, 0) : at], old[at : at + QUOTED_AFTER], new[at : at + QUOTED_AFTER]


def _lost_state(job: Job, plan: Plan, restored: bool, earlier: _Summary) -> _Cause:
    if plan.source and not restored:
        return "snapshot", "its snapshot was damaged or refused", "check the disk of `state_dir`"
    holder = plan.source.content if plan.source else plan.displaced
    if holder and common_length(holder.text, job.content.text) >= earlier.history.length:
        remedy = "`--swa-full` or more `--ctx-checkpoints` if the model can't rewind; else raise `shared_context`"
        return "server", "the server did not reuse what the slot held", remedy
    detail = "its state had left the slots, and no snapshot was worth restoring"
    return "eviction", detail, "raise `slots`, `cache.memory` or `cache.disk`"


def _changed(earlier: _Summary, later: _Summary, turn: Turn) -> _Cause | None:
    messages = turn.request.messages
    if turn.request.kind == "completion":
        return "prompt", "the client changed earlier text of the prompt", "have the client only append"
    pairs = enumerate(zip([*earlier.messages, earlier.reply], later.messages, strict=False))
    index = next((index for index, (old, new) in pairs if old != new), None)
    if index is not None and messages[index]["role"] in ("system", "developer"):
        remedy = "`volatile_text: {clocks: true}`, or its `patterns` or `tags`, if the change is routine"
        return "message", f"message {index} ({messages[index]['role']}) changed", remedy
    if list(earlier.tools.items()) != list(later.tools.items()):
        names = [name for name in earlier.tools | later.tools if earlier.tools.get(name) != later.tools.get(name)]
        if not names:
            return "tools", "the tools are in another order", "turn `canonicalize` on"
        how = "was added" if names[0] not in earlier.tools else "changed" if names[0] in later.tools else "is gone"
        return "tools", f"tool {names[0][:64]!r} {how}", "have the client send the same tools on each turn"
    if index is not None:
        role = messages[index]["role"]
        if index == len(earlier.messages) and _visible(messages[index]) == earlier.visible_reply:
            remedy = "turn `canonicalize` on; if it is, the reply was ambiguous or forgotten (`cache.plugins`)"
            return "reply", f"message {index} (the last reply) came back respelled or without its reasoning", remedy
        remedy = "none for a real edit; `volatile_text` `tags` for a reminder that the client moves"
        return "message", f"message {index} ({role[:20]}) changed", remedy
    if earlier.options != later.options:
        return "options", "the template's options changed", "send the same `chat_template_kwargs` on each turn"
    return None


def _template_rule(earlier: _Summary, keeps_prompt: bool, model: Model) -> _Cause:
    keep = f"`canonicalize: {{keep_reasoning: true}}`, or {_PAUSE}"
    if keeps_prompt and earlier.reasoning_tokens:
        return "template", "the template drops the last reply's reasoning", keep
    if keeps_prompt:
        remedy = "turn `canonicalize` on" if model.exact_prompts else _PAUSE
        return "template", "the template respells the last reply", remedy
    return "template", "the template rewrites earlier turns (old reasoning, a date, or text that it moves)", keep
