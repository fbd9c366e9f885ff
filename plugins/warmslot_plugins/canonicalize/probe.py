"""Learning a template's habits by rendering small made-up conversations. No rule here names a model."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import orjson

from warmslot.plugin import JSON, Memo, Message, Model, text_of, unless_refused
from warmslot_plugins.canonicalize.splice import common_start

T = TypeVar("T")

PLACEHOLDER = "Qz7placeholder9zQ"
MAX_FINDINGS = 512
MAX_QUESTION_BYTES = 4096
"""A question holds a client's template variables, which may be of any size."""

MAX_CLOSING = 80

TOOL_NAME = "alpha"
_NAMES = (TOOL_NAME, "omega")
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}},
    }
    for name in _NAMES
]
# What follows the last argument depends on its type, and on whether there is one.
_ARGUMENTS = ('{"x": "s"}', '{"x": 1}', "{}")
_REASONING = {"reasoning_content": "Qz3"}


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def call(arguments: str = "{}", *, which: int = 0, content: str = "") -> Message:
    function = {"name": _NAMES[which], "arguments": arguments}
    return said("assistant", content) | {"tool_calls": [{"id": _id(which), "type": "function", "function": function}]}


def result(text: str, *, which: int = 0) -> Message:
    return said("tool", text) | {"tool_call_id": _id(which), "name": _NAMES[which]}


def _id(which: int) -> str:
    return str(which) * 9  # Some templates insist on nine characters.


class TemplateProbe:
    """Each trial is made when first needed, and remembered."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._findings: Memo[bytes, Any] = Memo(MAX_FINDINGS)

    async def takes_reasoning(self, reply: Message) -> bool:
        """Some templates lose a reply's content, or refuse it, when it comes with reasoning."""
        content = "Qz1" if text_of(reply).strip() else ""
        has_calls = bool(reply.get("tool_calls"))

        async def trial() -> bool:
            plain = call(content=content) if has_calls else said("assistant", content)
            after = result("Qz2") if has_calls else said("user", "Qz2")
            without, reasoned = await asyncio.gather(
                self.render([said("user", "Qz0"), plain, after], {"tools": has_calls}),
                self.render([said("user", "Qz0"), plain | _REASONING, after], {"tools": has_calls}),
            )
            return reasoned is not None and (content in reasoned or content not in (without or ""))

        return await self._once(["reasoning", content, has_calls], trial)

    async def closing(self, role: str, body: JSON) -> str:
        """What the template writes after the last message's text, short of the generation prompt."""
        options = _options(body) | {"add_generation_prompt": False}

        async def trial() -> str:
            if role == "tool":
                last = [call(), result(PLACEHOLDER)]
            else:
                last = [said("assistant", "Qz1"), said(role, PLACEHOLDER)]
            prompt = await self.render([said("user", "Qz0"), *last], options) or ""
            closing = prompt.partition(PLACEHOLDER)[2]
            return closing if len(closing) <= MAX_CLOSING else ""

        return await self._once(["closing", role, options], trial)

    async def delimiter(self, reply: Message, next_role: str, body: JSON) -> str:
        """What the template always writes from the end of a reply's payload into the next message's header."""
        options = _options(body)
        has_calls = bool(reply.get("tool_calls"))

        async def between(which: int) -> str:
            """In a conversation's only round, or in the middle of a longer one."""
            if has_calls:
                replies = [call(arguments, which=which) for arguments in _ARGUMENTS]
            else:
                replies = [said("assistant", "Qz1"), said("assistant", "Qz2")]
            following = result(PLACEHOLDER, which=which) if next_role == "tool" else said(next_role, PLACEHOLDER)
            before = [said("user", "Qz0")]
            after = []
            if which:
                before += [call(), result("Qz3")] if has_calls else [said("assistant", "Qz3"), said("user", "Qz4")]
                after += [said("assistant", "Qz5"), said("user", "Qz6")]
            texts = await asyncio.gather(*(self.render([*before, one, following, *after], options) for one in replies))
            if not all(text and PLACEHOLDER in text for text in texts):
                return ""
            backwards = [(text or "").partition(PLACEHOLDER)[0][::-1] for text in texts]
            return common_start(*backwards)[::-1]

        async def trial() -> str:
            return common_start(*await asyncio.gather(between(0), between(1)))

        return await self._once(["delimiter", has_calls, next_role, options], trial)

    async def drops(self, marks: Sequence[str], messages: Sequence[Message], *, has_tools: bool) -> bool:
        """Whether the template takes these messages, and yet does not show all the marks."""

        async def trial() -> bool:
            prompt = await self.render(messages, {"tools": has_tools})
            return prompt is not None and not all(mark in prompt for mark in marks)

        return await self._once(["drops", marks, messages, has_tools], trial)

    async def render(self, messages: Sequence[Message], options: JSON, tools: list[JSON] = _TOOLS) -> str | None:
        """None if the template refuses. It is given the `tools` if `options` says so, under that name."""
        # The server builds its grammar even to render, and a refusal of that would pass for the template's.
        offer = {"tools": tools, "tool_choice": "none"} if options.get("tools") else {"tools": None}
        return await unless_refused(self._model.render({**options, **offer, "messages": list(messages)}))

    async def _once(self, question: object, trial: Callable[[], Awaitable[T]]) -> T:
        key = orjson.dumps(question)
        if key in self._findings:
            return self._findings[key]  # type: ignore[no-any-return]
        finding = await trial()
        if len(key) < MAX_QUESTION_BYTES:
            self._findings[key] = finding
        return finding


def _options(body: JSON) -> JSON:
    options = {name: body[name] for name in ("chat_template_kwargs", "reasoning_effort") if name in body}
    return options | {"tools": bool(body.get("tools"))}
