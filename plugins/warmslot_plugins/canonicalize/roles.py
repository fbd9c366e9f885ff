"""Repairing histories that a template would refuse, reorder or lose part of.

Every repair is made where the trouble is, and depends only on the messages up to there, so a history is
repaired alike on each turn. Moving a late system message to the top would change the prefix every time.
"""

import enum

import orjson

from warmslot.plugin import JSON, Message, reasoning_of, text_of
from warmslot_plugins.canonicalize.probe import TemplateProbe, call, result, said

INSTRUCTING = ("system", "developer")
OPENER = "(The conversation begins.)"
BRIDGE = "(Noted.)"
NO_RESULT = "(This call did not run.)"

_ORDINARY = {(None, "system"), (None, "user"), ("system", "user"), ("user", "assistant"), ("assistant", "user")}
_U0, _U1 = said("user", "Qz0"), said("user", "Qz1")
_A0, _A1 = said("assistant", "Qz3"), said("assistant", "Qz4")
_S0, _S1 = said("system", "Qz5"), said("system", "Qz6")


class Shape(enum.Enum):
    """Each is a history that shows whether the template copes."""

    DEVELOPER = (said("developer", "Qz5"), _U0)
    TWO_SYSTEMS = (_S0, _S1, _U0)
    LATE_SYSTEM = (_S0, _U0, _A0, _U1, _S1)
    TWO_USERS = (_U0, _U1)
    TWO_ASSISTANTS = (_U0, _A0, _A1, _U1)
    GREETING = (_S0, _A0, _U0)
    EMPTY_PREFILL = (_U0, said("assistant", ""))
    TOOL_RESULT = (_U0, call(), result("Qz7"))
    USER_AFTER_RESULT = (_U0, call(), result("Qz7"), _U1)
    UNANSWERED_CALL = (_U0, call(), _U1)
    CUT_ARGUMENTS = (_U0, call('{"x": "'), _U1)


async def repaired(messages: list[Message], probe: TemplateProbe) -> list[Message]:
    repair = _Repair(probe, messages[: _count_ordinary(messages)])
    for message in messages[len(repair.history) :]:
        await repair.add(message)
    last = repair.history[-1]
    is_empty = last["role"] == "assistant" and not (text_of(last) or reasoning_of(last) or last.get("tool_calls"))
    if is_empty and len(repair.history) > 1 and await repair.refuses(Shape.EMPTY_PREFILL):
        repair.history.pop()
    return repair.history


def _count_ordinary(messages: list[Message]) -> int:
    """How far the history is one that every template takes: a system message, then plain turns in alternation."""
    previous = None
    for index, message in enumerate(messages):
        if (previous, message["role"]) not in _ORDINARY or "tool_calls" in message:
            return index
        previous = message["role"]
    return len(messages)


class _Repair:
    def __init__(self, probe: TemplateProbe, history: list[Message]) -> None:
        self.history = history
        self._probe = probe
        self._begun = bool(history) and history[-1]["role"] not in INSTRUCTING
        self._refusals: dict[Shape, bool] = {}

    async def refuses(self, shape: Shape) -> bool:
        if shape not in self._refusals:
            self._refusals[shape] = not await self._probe.keeps(shape.value)
        return self._refusals[shape]

    async def add(self, message: Message) -> None:
        message = await self._in_a_known_role(message)
        role = message["role"]
        previous: Message = self.history[-1] if self.history else {"role": None}
        if not self._begun and role == "assistant" and await self.refuses(Shape.GREETING):
            self.history.append(said("user", OPENER))
        self._begun = self._begun or role not in INSTRUCTING

        if previous.get("tool_calls") and role != "tool" and await self.refuses(Shape.UNANSWERED_CALL):
            for unanswered in previous["tool_calls"]:
                await self.add({"role": "tool", "tool_call_id": unanswered.get("id", ""), "content": NO_RESULT})
            previous = self.history[-1]
        if previous["role"] == "tool" and role == "user" and await self.refuses(Shape.USER_AFTER_RESULT):
            self.history.append(said("assistant", BRIDGE))
        elif (shape := _repeat(previous, message, begun=self._begun)) and await self.refuses(shape):
            message = _merged(self.history.pop(), message)
        self.history.append(message)

    async def _in_a_known_role(self, message: Message) -> Message:
        role = message["role"]
        if role in INSTRUCTING and self._begun and await self.refuses(Shape.LATE_SYSTEM):
            return _as_user(message, "[System message]")
        if role == "developer" and await self.refuses(Shape.DEVELOPER):
            return message | {"role": "system"}
        if role == "tool" and await self.refuses(Shape.TOOL_RESULT):
            return _as_user(message, "[Tool result]")
        if not (calls := message.get("tool_calls")):
            return message
        if await self.refuses(Shape.TOOL_RESULT):
            spelled = [f"[Tool call] {one['function']['name']} {one['function']['arguments']}" for one in calls]
            return said("assistant", "\n".join(filter(None, [text_of(message), *spelled])))
        for function in (one["function"] for one in calls if not _is_whole(one["function"])):
            if await self.refuses(Shape.CUT_ARGUMENTS):
                cut = {"cut_off_arguments": function["arguments"]} if function["arguments"] else {}
                function["arguments"] = orjson.dumps(cut).decode()
        return message


def _repeat(previous: Message, message: Message, *, begun: bool) -> Shape | None:
    if not begun:
        return Shape.TWO_SYSTEMS if previous["role"] else None
    if previous["role"] != message["role"] or previous.get("tool_calls"):
        return None
    return {"user": Shape.TWO_USERS, "assistant": Shape.TWO_ASSISTANTS}.get(message["role"])


def _is_whole(function: JSON) -> bool:
    try:
        return isinstance(function["arguments"], dict) or isinstance(orjson.loads(function["arguments"]), dict)
    except orjson.JSONDecodeError:
        return False


def _as_user(message: Message, label: str) -> Message:
    return {"role": "user", "content": _joined(said("user", label), message, "\n")}


def _merged(first: Message, second: Message) -> Message:
    return first | second | {"role": first["role"], "content": _joined(first, second, "\n\n")}


def _joined(first: Message, second: Message, separator: str) -> str | list[JSON]:
    parts = [*_parts(first), *_parts(second)]
    if any(part["type"] != "text" for part in parts):
        return parts
    return separator.join(filter(None, [text_of(first), text_of(second)]))


def _parts(message: Message) -> list[JSON]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
