"""Keeps an agent's history warm for the request that sums it up.

Agents ask for a summary without their tools, and some under another system prompt. Both stand at the prompt's start,
so the longest history of the session would be evaluated again. Here they are put back, and calls are turned off.
"""

import hashlib
from dataclasses import replace
from typing import Any

import orjson

from warmslot.plugin import (
    IN_HISTORY,
    JSON,
    Change,
    ConversationMemory,
    Message,
    Model,
    Plugin,
    Remedy,
    RememberedTurn,
    Request,
    Settings,
    Turn,
    hook,
    listed_tools,
    preamble_of,
    text_of,
)

MARKUP_TOKENS = 16
"""About what a template writes around a message."""


class SummariesSettings(Settings):
    keep_prefix: bool = False
    """When a conversation goes on without its tools, keep them and its system prompt, and turn calls off."""


class Summaries(Plugin):
    settings: SummariesSettings

    def setup(self) -> None:
        self._memory = ConversationMemory(self.storage)

    @hook
    async def rewrite_request(self, request: Request, model: Model) -> None:
        if not self.settings.keep_prefix or request.kind != "chat" or request.messages[-1]["role"] == "assistant":
            return
        preamble = preamble_of(request.messages)
        history = request.messages[len(preamble) :]
        # A summary request must match the turns before it, so neither tools nor preamble may count.
        thread = await self._memory.recall_for(replace(request, body=request.body | {"tools": []}), history)
        if tools := listed_tools(request.body):
            start = {"tools": self._stored(request, tools), "preamble": self._stored(request, preamble)}
            request.state[self] = thread, start
        elif not await self._put_back(request, model, [turn for turn in thread.turns if turn.is_proved]):
            request.state[self] = thread, {}  # Or it could later pass for a look-alike that had tools.

    @hook
    def turn_ended(self, turn: Turn) -> None:
        if self in turn.request.state:
            thread, start = turn.request.state[self]
            data = start | {"tokens": turn.reply.prompt_tokens + turn.reply.generated_tokens}
            self._memory.remember(thread, self._memory.reply_of(turn), data, private=start.get("tools"))

    @hook
    def suggest_remedy(self, change: Change) -> Remedy | None:
        has_lost_tools = change.cause == "tools" and not listed_tools(change.later.body)
        return Remedy({"keep_prefix": True}) if has_lost_tools and not self.settings.keep_prefix else None

    def _stored(self, request: Request, value: Any) -> str:
        """Returns its key. Many turns share one copy."""
        key = hashlib.sha256(orjson.dumps(value)).hexdigest()
        if self.storage.get(request.scope, key) is None:
            self.storage.put(request.scope, key, value)
        return key

    async def _put_back(self, request: Request, model: Model, proved: list[RememberedTurn]) -> bool:
        """Returns whether the request now starts as the last of its `proved` turns did."""
        if not proved or "tools" not in proved[-1].data or not _wants_plain_text(request):
            return False
        last = proved[-1]
        tools = self.storage.get(request.scope, last.data["tools"])
        old_preamble = self.storage.get(request.scope, last.data["preamble"])
        if tools is None or old_preamble is None:
            return False
        preamble = preamble_of(request.messages)
        history = request.messages[len(preamble) :]
        seen = history[: last.index + 1]
        unseen = history[last.index + 1 :]
        is_replaced = _is_another(preamble, old_preamble)
        if is_replaced:
            # A long reply proves little without the system prompt that led to it, but the ids of calls do.
            if unseen[-1]["role"] != "user" or not any(history[turn.index].get("tool_calls") for turn in proved):
                return False
            unseen[-1] = _after(preamble, unseen[-1])
        if not await _fits(request, model, last.data["tokens"], unseen):
            return False

        request.body["tools"] = [*tools, *(request.body.get("tools") or ())]
        request.body["tool_choice"] = "none"
        request.report_repair("tools_kept", "tools")
        if is_replaced:
            request.messages[:] = [*old_preamble, *seen, *unseen]
            request.report_repair("system_prompt_kept", "messages[0]")
        return True


def _wants_plain_text(request: Request) -> bool:
    """A tool that was found in the history may be called even where the request lists none."""
    body = request.body
    if request.response_schemas or body.get("grammar") or body.get("tool_choice") == "required":
        return False
    has_found_tools = any(IN_HISTORY in tool for tool in body.get("tools") or ())
    return not has_found_tools or request.messages[-1]["role"] != "tool"


def _is_another(preamble: list[Message], old: list[Message]) -> bool:
    """Whether most of its text is new. A system prompt with a new date is still the old one."""
    old_lines = {line for message in old for line in text_of(message).splitlines()}
    lines = [line for message in preamble for line in text_of(message).splitlines()]
    return 2 * sum(len(line) for line in lines if line not in old_lines) > sum(map(len, lines))


def _after(preamble: list[Message], question: Message) -> Message:
    instructions = "\n\n".join(map(text_of, preamble))
    content: str | list[JSON] = question["content"]
    if isinstance(content, list):
        return question | {"content": [{"type": "text", "text": instructions}, *content]}
    return question | {"content": f"{instructions}\n\n{content}"}


async def _fits(request: Request, model: Model, held: int, unseen: list[Message]) -> bool:
    """A summary is asked for when the context is nearly full, and the client has not counted what is put back."""
    room = min(request.max_tokens or model.context, model.context // 8)
    calls = (call["function"] for message in unseen for call in message.get("tool_calls") or ())
    texts = [*map(text_of, unseen), *(orjson.dumps(call).decode() for call in calls)]
    added = len(await model.tokenize("\n".join(texts))) + MARKUP_TOKENS * len(unseen)
    return held + added + room <= model.context
