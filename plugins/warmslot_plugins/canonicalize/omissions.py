"""Showing the model those parts of a request that its template leaves out.

Each is found by rendering a made-up chat with a mark in that part. The part is then written where the template does
show text. This is done on the copy that is sent, so a history is still recognised as the client spells it.
"""

from collections.abc import Callable

import orjson

from warmslot.plugin import Message, Request, has_media, preamble_of, text_of
from warmslot_plugins.canonicalize import arguments, repairs
from warmslot_plugins.canonicalize.probe import TOOL_NAME, TemplateProbe, call, result, said
from warmslot_plugins.canonicalize.shapes import calls_of

ASIDE_LABEL = "[Said with the call]"
_MARK = "Qz9shown9zQ"
_QUESTION = said("user", "Qz0")
_ANSWER = said("assistant", "Qz1")
_PART_MARKS = [f"{_MARK}\n{number}" for number in range(3)]
"""A line break does not survive a template that prints the list of parts as JSON."""
_PARTS = [{"type": "text", "text": mark} for mark in _PART_MARKS]
_ROUND = [call(), result("Qz3")]
_BEFORE = {"system": [], "developer": [], "user": [], "assistant": [_QUESTION], "tool": [_QUESTION, call()]}
"""The shortest history that leads to a message of each role."""


class Omissions:
    def __init__(self, probe: TemplateProbe, request: Request) -> None:
        self._probe = probe
        self._request = request
        self._has_tools = bool(request.body.get("tools"))
        self._messages = list(request.messages)
        self._end = len(self._messages) - (self._messages[-1]["role"] == "assistant")
        """A prefill stays as it is."""

    async def mended(self, is_verbatim: Callable[[Message], bool]) -> list[Message]:
        """`is_verbatim` tells the replies that will enter the prompt as the model wrote them."""
        history = self._request.messages[: self._end]
        last_places = {message["role"]: index for index, message in enumerate(history) if not calls_of(message)}
        earlier: list[Message] = []
        for index, message in enumerate(history):
            if isinstance(self._messages[index].get("content"), list):
                await self._join_parts(index)
            if message.get("name") and message.get("content") and message["role"] != "tool":
                await self._write_name(index)
            if not calls_of(message):
                continue
            await self._quote_values(index)
            if text_of(message).strip() and not is_verbatim(message):
                later = [_ANSWER, *_ROUND] if index < last_places.get("assistant", 0) else []
                if index < last_places.get("user", 0):
                    later = [_ANSWER, _QUESTION]
                await self._move_aside(index, earlier, later)
            earlier = _ROUND
        if "user" in last_places:
            await self._write_tools(last_places["user"])
        await self._move_system_text()
        return self._messages

    async def _join_parts(self, index: int) -> None:
        message = self._messages[index]
        parts = message["content"]
        if has_media(message):
            return
        sample = _around(message["role"], {"content": _PARTS[: len(parts)]})
        drops_parts = await self._probe.drops(_PART_MARKS[: len(parts)], sample, has_tools=self._has_tools)
        if drops_parts or (message["role"] == "user" and await self._parts_hide_tools()):
            self._replace(index, message | {"content": text_of(message)}, "parts_joined")

    async def _write_tools(self, index: int) -> None:
        """A question with media must stay in parts."""
        message = self._messages[index]
        if message["role"] == "user" and isinstance(message["content"], list) and await self._parts_hide_tools():
            offer = said("user", f"You may call these tools:\n{orjson.dumps(self._request.body['tools']).decode()}\n")
            self._replace(index, message | {"content": repairs.joined([offer, message], "\n")}, "tools_as_text")

    async def _parts_hide_tools(self) -> bool:
        """Some templates put the tools before the newest question, and can't find that if it is in parts."""
        sample = [said("system", "Qz3"), *_around("user", {"content": _PARTS})]
        return self._has_tools and await self._probe.drops([TOOL_NAME], sample, has_tools=True)

    async def _write_name(self, index: int) -> None:
        message = self._messages[index]
        if await self._drops(_around(message["role"], {"name": _MARK})):
            self._replace(index, repairs.with_name_as_text(message), "name_as_text")

    async def _quote_values(self, index: int) -> None:
        for kind in dict.fromkeys(kind for one in calls_of(self._messages[index]) for kind in arguments.kinds_in(one)):
            sample = [_QUESTION, call(f'{{"x": {kind.sample}}}'), result("Qz2")]
            if not await self._probe.drops([kind.sign], sample, has_tools=self._has_tools):
                continue
            message = self._messages[index]
            calls = [arguments.quoted(one, kind) for one in calls_of(message)]
            if calls != calls_of(message):
                self._replace(index, message | {"tool_calls": calls}, "values_quoted")

    async def _move_aside(self, index: int, earlier: list[Message], later: list[Message]) -> None:
        """Text beside calls goes ahead of their results: a message of its own would upset the order of turns.

        `earlier` and `later` stand for the history around it, by which some templates decide whether to show it.
        """
        sample = [_QUESTION, *earlier, call(content=_MARK), result("Qz2"), *later]
        if index + 1 == self._end or not await self._drops(sample):
            return
        aside = said("assistant", f"{ASIDE_LABEL} {text_of(self._messages[index]).strip()}")
        following = self._messages[index + 1]
        self._messages[index + 1] = following | {"content": repairs.joined([aside, following], "\n\n")}
        self._request.report_repair("text_after_call", f"messages[{index}]")

    async def _move_system_text(self) -> None:
        messages = self._messages
        leading = preamble_of(messages)
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not leading or not questions:
            return
        ending = {"user": [], "tool": [call(), result("Qz2")]}.get(messages[self._end - 1]["role"])
        if ending is None:
            ending = [said(messages[self._end - 1]["role"][:32], "Qz2")]
        prefill = [_ANSWER] if self._end < len(messages) else []
        earlier = [_QUESTION, _ANSWER] if questions[1:] else []
        opening = [said("system", _MARK), *earlier, _QUESTION]
        if not await self._drops([*opening, *ending, *prefill]):
            return
        # A template that shows it only at times puts it in the newest question, where the slot then has it too.
        place = questions[0] if await self._drops(opening) else questions[-1]
        messages[place] = messages[place] | {"content": repairs.joined([*leading, messages[place]], "\n\n")}
        del messages[: len(leading)]
        self._request.report_repair("system_text_moved", "messages[0]")

    async def _drops(self, sample: list[Message]) -> bool:
        return await self._probe.drops([_MARK], sample, has_tools=self._has_tools)

    def _replace(self, index: int, message: Message, repair: str) -> None:
        self._messages[index] = message
        self._request.report_repair(repair, f"messages[{index}]")


async def try_usual_chat(probe: TemplateProbe) -> None:
    """At load, so that the first requests find their answers remembered."""
    for earlier in ([], [_QUESTION, _ANSWER]):
        await probe.drops([_MARK], [said("system", _MARK), *earlier, _QUESTION], has_tools=False)


def _around(role: str, fields: Message) -> list[Message]:
    """A short chat with one message of this role, which has these fields."""
    message = result("Qz2") if role == "tool" else said(role[:32], "Qz2")
    after = [] if role in ("user", "tool") else [_QUESTION]
    return [*_BEFORE.get(role, [_QUESTION]), message | fields, *after]
