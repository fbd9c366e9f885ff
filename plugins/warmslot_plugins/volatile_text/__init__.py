"""Keeps text that changes on every turn from changing the prompt's prefix.

The text stays as it was first seen, and its new value is stated in the newest turn. That statement is then
part of the history too, and is put back on each later turn.
"""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from warmslot.plugin import (
    JSON,
    ConversationMemory,
    Message,
    Plugin,
    Request,
    Settings,
    Thread,
    Turn,
    hook,
    text_of,
)
from warmslot_plugins.volatile_text.scanner import INSTRUCTING, Reading, Scanner, media_of, with_text

_NONCE = re.compile(r"(x-anthropic-billing-header:[^\n]{0,200}?\bcch=)\w+")


class VolatileTextSettings(Settings):
    nonces: bool = True
    """Give billing nonces in system messages a fixed value. They mean nothing to a model."""

    clocks: bool = False
    """Treat dates and times in system messages as changing text."""

    patterns: list[re.Pattern[str]] = Field(default_factory=list)
    """Regular expressions for changing text in any message but the assistant's."""

    tags: list[Annotated[str, Field(pattern=r"^[\w:-]+$")]] = Field(default_factory=list)
    """Names of tags whose blocks change, or move from one user message to the next."""


@dataclass(frozen=True)
class _Progress:
    thread: Thread
    data: JSON


class VolatileText(Plugin):
    settings: VolatileTextSettings

    def setup(self) -> None:
        settings = self.settings
        self._scanner = Scanner(clocks=settings.clocks, patterns=settings.patterns, tags=settings.tags)
        self._memory = ConversationMemory(self.storage)

    @hook
    def rewrite_request(self, request: Request) -> None:
        messages = request.messages
        if self.settings.nonces:
            for message in messages:
                if message["role"] in INSTRUCTING:
                    _neutralise(message)
        if messages and not self._scanner.is_idle:
            end = len(messages) - (messages[-1]["role"] == "assistant")
            history = messages[:end]
            request.state[self] = self._steady(request.scope, history)
            messages[:end] = history

    @hook
    def turn_ended(self, turn: Turn) -> None:
        if progress := turn.request.state.get(self):
            self._memory.remember(progress.thread, self._memory.reply_of(turn), progress.data, private=progress.data)

    def _steady(self, scope: str, messages: list[Message]) -> _Progress:
        readings = [self._scanner.read(message) for message in messages]
        masked = [
            message if message["role"] == "assistant" else with_text(message, reading.steady)
            for message, reading in zip(messages, readings, strict=True)
        ]
        thread = self._memory.recall(scope, masked)
        seen = thread.turns[-1].index + 1 if thread.turns else 0
        # Each turn stores only what it added, by message number.
        forms = {int(index): form for turn in thread.turns for index, form in turn.data["forms"].items()}
        told = {int(index): known for turn in thread.turns for index, known in turn.data["told"].items()}

        data: JSON = {"forms": {}, "told": {}}
        news: list[str] = []
        for index, (message, reading) in enumerate(zip(messages, readings, strict=True)):
            known = [reading.values, reading.blocks]
            if index < seen:
                changes = _changes(told.get(index, [[], []]), reading, instructing=message["role"] in INSTRUCTING)
                news += changes
                messages[index] = _in_form(message, forms[index]) if index in forms else _plain(message, masked[index])
                if changes:
                    data["told"][str(index)] = known
            elif any(known):
                data["told"][str(index)] = known
        if news:
            messages[-1] = _with_note(messages[-1], f"[Now: {'; '.join(dict.fromkeys(news))}]")
        for index in range(seen, len(messages)):
            if text_of(messages[index]) != readings[index].steady:
                data["forms"][str(index)] = _form(messages[index])
        return _Progress(thread, data)


def _neutralise(message: Message) -> None:
    content = message["content"]
    if isinstance(content, str):
        message["content"] = _NONCE.sub(r"\g<1>00000", content)
    for part in content if isinstance(content, list) else ():
        if part["type"] == "text":
            part["text"] = _NONCE.sub(r"\g<1>00000", part["text"])


def _changes(told: list[list[str]], now: Reading, *, instructing: bool) -> list[str]:
    """What the model must be told. A block that has left a user's message is a reminder that has moved on."""
    values, blocks = told
    changes = [new for old, new in zip(values, now.values, strict=False) if old != new]
    if now.blocks != blocks:
        changes += now.blocks
        still_there = {_tag(block) for block in now.blocks}
        gone = (tag for tag in map(_tag, blocks) if tag not in still_there) if instructing else ()
        changes += [f"<{tag}> no longer applies" for tag in gone]
    return changes


def _tag(block: str) -> str:
    return block.rpartition("</")[2].removesuffix(">")


def _form(message: Message) -> str | list[JSON | None] | None:
    """The content, with a gap for each image: the client sends those again."""
    content = message["content"]
    return [part if part["type"] == "text" else None for part in content] if isinstance(content, list) else content


def _in_form(message: Message, form: str | list[JSON | None]) -> Message:
    media = iter(media_of(message))
    return message | {"content": [part or next(media) for part in form] if isinstance(form, list) else form}


def _plain(message: Message, masked: Message) -> Message:
    """A message that was first seen with nothing changing in it."""
    return message if text_of(message) == text_of(masked) else masked


def _with_note(message: Message, note: str) -> Message:
    content = message["content"]
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": note}]}
    return message | {"content": f"{content or ''}\n\n{note}"}
