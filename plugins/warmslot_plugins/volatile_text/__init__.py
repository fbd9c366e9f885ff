"""Keeps text that varies, between turns or between conversations, out of the prompt's prefix.

A stand-in takes the text's place, and a note states it further on. Each turn remembers where its notes stood, so that
the next can leave them there. Only places and digests are stored: all text in a prompt comes from its own request.
"""

import asyncio
import functools
import re
from typing import Annotated

from pydantic import Field

from warmslot.plugin import Change, Model, Plugin, Remedy, Request, Settings, Turn, hook, text_of
from warmslot_plugins.volatile_text import billing, documents, moves, remedies
from warmslot_plugins.volatile_text.history import History, Placement
from warmslot_plugins.volatile_text.layouts import Layouts
from warmslot_plugins.volatile_text.notes import Notes
from warmslot_plugins.volatile_text.opening import Opening
from warmslot_plugins.volatile_text.scanner import Scanner


class VolatileTextSettings(Settings):
    nonces: bool = True
    """Take Claude Code's billing line, which changes and means nothing to a model, out of system messages."""

    learn: bool = False
    """Find what varies between near-identical system prompts, and put it last. Keep messages that a client moves."""

    clocks: bool = False
    """Treat dates and times in system messages as changing text."""

    patterns: list[re.Pattern[str]] = Field(default_factory=list)
    """Regular expressions for changing text in any message but the assistant's."""

    tags: list[Annotated[str, Field(pattern=r"^[\w:-]+$")]] = Field(default_factory=list)
    """Names of tags whose blocks change, or move from one user message to the next."""


class VolatileText(Plugin):
    settings: VolatileTextSettings
    storage_version = 2  # Version 1 held the texts themselves, and reads as absent.

    def setup(self) -> None:
        settings = self.settings
        self._scanner = Scanner(clocks=settings.clocks, patterns=settings.patterns, tags=settings.tags)
        self._layouts = Layouts(self.storage)

    @hook
    async def rewrite_request(self, request: Request, model: Model) -> None:
        settings = self.settings
        messages = request.messages
        changes = {"billing_lines": billing.remove(messages) if settings.nonces else 0}
        if messages and (settings.learn or settings.clocks or settings.patterns or settings.tags):
            changes |= await self._stabilise(request, model)
        if any(changes.values()):
            request.notes["volatile_text"] = {name: count for name, count in changes.items() if count}

    @hook
    def plan_prefill(self, turn: Turn) -> None:
        """The later plugins foresee the next prompt from this request, so it must lose what that will lack."""
        if notes := turn.request.state.get(self):
            notes.drop_fleeting()

    @hook
    async def suggest_remedy(self, change: Change, model: Model) -> Remedy | None:
        if change.cause != "message":
            return None
        gains = []
        candidates = remedies.candidates(change, self.settings.model_dump(mode="json"))
        for remedy in await asyncio.to_thread(list, candidates):
            rewrite = functools.partial(self.with_settings(**remedy.settings)._stabilise, model=model)
            gain = await remedies.kept_chars(change, rewrite, teaches="learn" in remedy.settings)
            gains.append((gain, remedy))
        return remedies.best(gains, change)

    async def _stabilise(self, request: Request, model: Model) -> dict[str, int]:
        end = len(request.messages) - (request.messages[-1]["role"] == "assistant")  # A prefill stays as it is.
        if not end:
            return {}
        read = functools.partial(History.of, request.messages[:end], self._scanner, model.context)
        history = await asyncio.to_thread(read)
        kept = documents.put_documents_back(history, self.storage, request.scope)
        if kept:
            request.pinned += kept
            history = await asyncio.to_thread(read)
        before = history.last_placement(self.storage, request.scope)
        now = Placement(history.signature)
        moved = moves.put_messages_back(history, before, now) if self.settings.learn else []
        reminders = moves.put_reminders_back(history, before, now, room=model.context)
        counts = {"moved_messages": len(moved), "kept_reminders": reminders, "kept_documents": len(kept)}
        opening = await asyncio.to_thread(Opening, history) if self.settings.learn else None
        if opening:
            counts["joined_messages"] = opening.join_instructions()
        notes = request.state[self] = Notes(history, before, now)
        notes.take_values()
        request.pinned += (text_of(entry.message) for entry in moved if entry not in history.preamble)
        if opening:
            opening.merge_instructions()
            lead, counts["moved_blocks"] = await asyncio.to_thread(opening.sort_blocks)
            used = before.layout if before else None
            now.layout, lines = await self._layouts.split(request.scope, history, used, opening.workspace)
            notes.take_lines(lines, lead)
        request.pinned += notes.write()
        if opening:
            request.shared_ends += (lead, opening.before_question())
        history.remember(self.storage, request.scope, now)
        request.messages[:end] = [entry.message for entry in history.entries]
        unscanned = sum(entry.is_unscanned for entry in history.entries)
        return counts | {"notes": len(notes), "unscanned_messages": unscanned}
