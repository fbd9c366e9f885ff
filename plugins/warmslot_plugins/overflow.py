"""Refuses a prompt that is too long before it takes a slot, or trims its oldest turns."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Literal

import orjson
from pydantic import Field

from warmslot.plugin import (
    ConversationMemory,
    Message,
    Model,
    Plugin,
    Prompt,
    Request,
    RequestError,
    Settings,
    Thread,
    Turn,
    hook,
    text_of,
)

HOPELESS_CHARS_A_TOKEN = 32
MARKUP_CHARS = 24
USUAL_CHARS_A_TOKEN = 4
REPLY_SHARE = 1 / 8
"""The most of the context that trimming keeps free for a reply."""


class OverflowSettings(Settings):
    policy: Literal["error", "trim"] = "error"

    keep: Annotated[float, Field(gt=0, le=0.8)] = 0.4
    """The share of the context beyond the system prompt that is still full after a trim."""


@dataclass
class _Cut:
    """Where a conversation's kept turns start, as a place in the whole history."""

    thread: Thread
    history: list[Message]
    start: int
    applied: int = 0


class Overflow(Plugin):
    settings: OverflowSettings

    def setup(self) -> None:
        self._memory = ConversationMemory(self.storage)

    @hook
    async def rewrite_request(self, request: Request, model: Model) -> None:
        if self.settings.policy == "trim" and request.kind == "chat":
            thread = self._memory.recall(request.scope, request.messages)
            cut = request.state[self] = _Cut(
                thread, list(request.messages), thread.turns[-1].data if thread.turns else 0
            )
            if _is_hopeless(cut.history[cut.start :], model):
                self._advance(
                    cut, request, sum(map(_size, cut.history[cut.start :])) // USUAL_CHARS_A_TOKEN, model.context
                )
            _apply(cut, request)
        # Even rendering a prompt of many megabytes would hold the server up.
        if _is_hopeless(request.messages, model):
            text = Prompt("".join(map(text_of, request.messages)))
            raise RequestError.context_overflow(await model.count_tokens(request, text), model.context)

    @hook
    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> Prompt | None:
        cut: _Cut | None = request.state.get(self)
        if cut and cut.start == cut.applied and not await model.fits(request, prompt, _reply_room(request, model)):
            self._advance(cut, request, await model.count_tokens(request, prompt), model.context)
        if cut and cut.start > cut.applied:
            _apply(cut, request)
            return await model.prompt(request)
        if not await model.fits(request, prompt):
            raise RequestError.context_overflow(await model.count_tokens(request, prompt), model.context)
        return None

    @hook
    def turn_ended(self, turn: Turn, model: Model) -> None:
        """If the next turn may not fit, its cut is chosen now, so that it can be prefilled in the pause."""
        request, reply = turn.request, turn.reply
        if not (cut := request.state.get(self)):
            return
        tokens = reply.prompt_tokens + reply.generated_tokens
        picture = _picture_size(request, reply.prompt_tokens)
        asked = [_size(message, picture) for message in request.messages[-8:] if message["role"] in ("user", "tool")]
        expected = 1.5 * max(asked, default=0) * reply.prompt_tokens / _total_size(request, picture)
        if tokens + min(expected, model.context / 4) + _reply_room(request, model) > model.context:
            self._advance(cut, request, tokens, model.context)
        if cut.start:
            self._memory.remember(cut.thread, reply.message, cut.start)

    def _advance(self, cut: _Cut, request: Request, tokens: int, context: int) -> None:
        """One large step, so that many turns follow before the prefix changes again."""
        history = cut.history
        picture = _picture_size(request, tokens)
        tokens_a_char = tokens / _total_size(request, picture)
        sizes_from = list(itertools.accumulate(_size(message, picture) for message in reversed(history)))[::-1]
        fixed = tokens - tokens_a_char * sizes_from[max(cut.start, _preamble(history))]
        for start in range(max(cut.start, _preamble(history)) + 1, len(history)):
            if _starts_turn(history, start):
                cut.start = start
                if tokens_a_char * sizes_from[start] <= self.settings.keep * (context - fixed):
                    return


def _apply(cut: _Cut, request: Request) -> None:
    dropped = cut.history[_preamble(cut.history) : cut.start]
    # In the middle of an agent's run, the task that it was given stays.
    if dropped and cut.history[cut.start]["role"] != "user":
        task = next((message for message in reversed(dropped) if message["role"] == "user"), None)
        dropped = [message for message in dropped if message is not task]
    if dropped:
        gone = set(map(id, dropped))
        request.messages[:] = [message for message in request.messages if id(message) not in gone]
        request.notes["trimmed_messages"] = len(dropped)
    cut.applied = cut.start


def _preamble(history: list[Message]) -> int:
    roles = (message["role"] for message in history[:-1])
    return sum(1 for _ in itertools.takewhile(lambda role: role in ("system", "developer"), roles))


def _starts_turn(history: list[Message], index: int) -> bool:
    """A cut here parts no call from its results."""
    role = history[index]["role"]
    return role == "user" or (role == "assistant" and history[index - 1]["role"] == "tool" and index < len(history) - 1)


def _size(message: Message, picture: int = 0) -> int:
    """In characters, of which a picture counts for `picture`."""
    calls = sum(len(str(call["function"])) for call in message.get("tool_calls") or ())
    return MARKUP_CHARS + len(text_of(message)) + calls + picture * _pictures(message)


def _total_size(request: Request, picture: int = 0) -> int:
    tools = len(orjson.dumps(request.body.get("tools") or []))
    return tools + sum(_size(message, picture) for message in request.messages)


def _pictures(message: Message) -> int:
    content = message.get("content")
    return sum(part["type"] != "text" for part in content) if isinstance(content, list) else 0


def _picture_size(request: Request, tokens: int) -> int:
    """Whatever part of a prompt's `tokens` its text does not account for is put down to its pictures."""
    pictures = sum(map(_pictures, request.messages))
    return max(tokens * USUAL_CHARS_A_TOKEN - _total_size(request), 0) // pictures if pictures else 0


def _is_hopeless(messages: list[Message], model: Model) -> bool:
    return sum(map(len, map(text_of, messages))) > HOPELESS_CHARS_A_TOKEN * model.context


def _reply_room(request: Request, model: Model) -> int:
    return max(min(request.max_tokens or model.context, round(REPLY_SHARE * model.context)), 1)
