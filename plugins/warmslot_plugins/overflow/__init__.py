"""Refuses a prompt that is too long before it takes a slot, or trims its oldest turns."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Literal

import orjson
from pydantic import Field

from warmslot.plugin import (
    IN_HISTORY,
    Change,
    Message,
    Model,
    Plugin,
    Prompt,
    Remedy,
    Request,
    RequestError,
    Settings,
    Turn,
    definition_of,
    hook,
    preamble_of,
    text_of,
)
from warmslot_plugins.overflow.window import Window

HOPELESS_CHARS_A_TOKEN = 32
MARKUP_CHARS = 24
USUAL_CHARS_A_TOKEN = 4
REPLY_SHARE = 1 / 8
"""The most of the context that trimming keeps free for a reply."""
MIN_SLIDING_CHARS = 2000
"""A client's window that is smaller than this costs too little to be worth cutting."""


class OverflowSettings(Settings):
    policy: Literal["error", "trim"] = "error"
    """`error` refuses the prompt, and `trim` drops its oldest turns. A request's `truncate` overrules this."""

    keep: Annotated[float, Field(gt=0, le=0.8)] = 0.4
    """How full a trim leaves the context, not counting the system prompt."""


@dataclass
class _Cut:
    """Where a conversation's kept turns start, as a place in the whole history."""

    window: Window
    history: list[Message]
    start: int = 0
    applied: int = 0


class Overflow(Plugin):
    settings: OverflowSettings
    storage_version = 2  # Version 1 tied each cut to a reply, and reads as absent.

    @hook
    async def rewrite_request(self, request: Request, model: Model) -> None:
        if request.kind == "chat" and request.body.get("truncate", self.settings.policy == "trim") is True:
            cut = request.state[self] = self._last_cut(request)
            if _is_hopeless(cut.history[cut.start :], model):
                guess = sum(map(_size, cut.history[cut.start :])) // USUAL_CHARS_A_TOKEN
                self._advance(cut, request, guess, model.context)
            _apply(cut, request)
        # Even rendering a prompt of many megabytes would hold the server up.
        if _is_hopeless(request.messages, model):
            text = Prompt("".join(map(text_of, request.messages)))
            tokens = await model.count_tokens(request, text)
            if tokens >= model.context:  # Rules and padding make very long tokens, so it may fit after all.
                raise RequestError.context_overflow(tokens, model.context)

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
        """If the next turn may not fit, its cut is chosen now, so that it can be prefilled between turns."""
        request = turn.request
        reply = turn.reply
        cut = request.state.get(self)
        if not cut:
            return
        tokens = reply.prompt_tokens + reply.generated_tokens
        image = _image_size(request, reply.prompt_tokens)
        asked = [_size(message, image) for message in request.messages[-8:] if message["role"] in ("user", "tool")]
        expected = 1.5 * max(asked, default=0) * reply.prompt_tokens / _total_size(request, image)
        if tokens + min(expected, model.context / 4) + _reply_room(request, model) > model.context:
            self._advance(cut, request, tokens, model.context)
        cut.window.remember(self.storage, cut.start)

    @hook
    def suggest_remedy(self, change: Change) -> Remedy | None:
        if self.settings.policy == "trim" or change.cause != "message":
            return None
        trial = self.with_settings(policy="trim")
        trial._last_cut(change.earlier)
        cut = trial._last_cut(change.later)
        if cut.start <= _preamble(cut.history):
            return None
        return Remedy({"policy": "trim"}, "It drops more turns at once, so the next ones stay warm")

    def _last_cut(self, request: Request) -> _Cut:
        """The last turn's cut. A client that drops a turn for each new one is cut deeper, once it has passed that."""
        history = list(request.messages)
        cut = _Cut(Window(request, _preamble(history)), history)
        start, has_slid = cut.window.recall(self.storage)
        if start is not None:
            cut.start = start
        elif has_slid and self.settings.policy == "trim":  # A request's `truncate` allows only what makes it fit.
            size = sum(map(_size, history[_preamble(history) :]))
            if size >= MIN_SLIDING_CHARS:
                _move(cut, self.settings.keep * size, _sizes_from(history))
        # Now as well, since the next turn may come before this one has ended, or in place of its reply.
        cut.window.remember(self.storage, cut.start)
        return cut

    def _advance(self, cut: _Cut, request: Request, tokens: int, context: int) -> None:
        """One large step, so that many turns follow before the prefix changes again."""
        history = cut.history
        image = _image_size(request, tokens)
        tokens_a_char = tokens / _total_size(request, image)
        sizes_from = _sizes_from(history, image)
        fixed = tokens - tokens_a_char * sizes_from[max(cut.start, _preamble(history))]
        _move(cut, self.settings.keep * (context - fixed) / tokens_a_char, sizes_from)


def _move(cut: _Cut, size: float, sizes_from: list[int]) -> None:
    """To the first turn from which the rest has at most this size, or else to the last."""
    for start in range(max(cut.start, _preamble(cut.history)) + 1, len(cut.history)):
        if _starts_turn(cut.history, start):
            cut.start = start
            if sizes_from[start] <= size:
                return


def _sizes_from(history: list[Message], image: int = 0) -> list[int]:
    return list(itertools.accumulate(_size(message, image) for message in reversed(history)))[::-1]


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
        _keep(request, [*_definitions_in(dropped, request), *request.pinned])
    cut.applied = cut.start


def _definitions_in(messages: list[Message], request: Request) -> list[str]:
    """Of tools that may still be called. The last is first, so that two cuts in a row leave what one deep cut does."""
    definitions = [definition_of(tool) for tool in request.body.get("tools") or () if IN_HISTORY in tool]
    if not definitions:
        return []
    texts = list(map(text_of, messages))
    return [one for one in reversed(definitions) if any(one in text for text in texts)]


def _keep(request: Request, needed: list[str]) -> None:
    """A needed text whose message is gone now opens the first user's message that is left."""
    texts = list(map(text_of, request.messages))
    lost = [one for one in needed if not any(one in text for text in texts)]
    first = next((message for message in request.messages if message["role"] == "user"), None)
    if lost and first:
        content = first["content"]
        text = "\n\n".join(lost)
        is_parts = isinstance(content, list)
        first["content"] = [{"type": "text", "text": text}, *content] if is_parts else f"{text}\n\n{content}"


def _preamble(history: list[Message]) -> int:
    return len(preamble_of(history[:-1]))


def _starts_turn(history: list[Message], index: int) -> bool:
    """A cut here parts no call from its results."""
    role = history[index]["role"]
    return role == "user" or (role == "assistant" and history[index - 1]["role"] == "tool" and index < len(history) - 1)


def _size(message: Message, image: int = 0) -> int:
    """In characters, of which an image counts for `image`."""
    calls = sum(len(str(call["function"])) for call in message.get("tool_calls") or ())
    return MARKUP_CHARS + len(text_of(message)) + calls + image * _images(message)


def _total_size(request: Request, image: int = 0) -> int:
    tools = len(orjson.dumps(request.body.get("tools") or []))
    return tools + sum(_size(message, image) for message in request.messages)


def _images(message: Message) -> int:
    content = message.get("content")
    return sum(part["type"] != "text" for part in content) if isinstance(content, list) else 0


def _image_size(request: Request, tokens: int) -> int:
    """Whatever part of a prompt's `tokens` its text does not account for is put down to its images."""
    images = sum(map(_images, request.messages))
    return max(tokens * USUAL_CHARS_A_TOKEN - _total_size(request), 0) // images if images else 0


def _is_hopeless(messages: list[Message], model: Model) -> bool:
    return sum(map(len, map(text_of, messages))) > HOPELESS_CHARS_A_TOKEN * model.context


def _reply_room(request: Request, model: Model) -> int:
    return max(min(request.max_tokens or model.context, round(REPLY_SHARE * model.context)), 1)
