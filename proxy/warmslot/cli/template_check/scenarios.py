"""The conversations that show how a template breaks prefixes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmslot.plugin import JSON, Message

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "The weather to come.",
            "parameters": {
                "type": "object",
                "properties": {
                    "days": {"type": "integer", "description": "How many days."},
                    "city": {"type": "string", "description": "Where."},
                },
                "required": ["days", "city"],
            },
        },
    }
]


@dataclass(frozen=True)
class Line:
    """What the model means to say in one turn."""

    reasoning: str
    content: str = ""

    cities: tuple[str, ...] = ()
    """It calls the tool once for each."""

    @property
    def arguments(self) -> list[JSON]:
        return [{"days": 3, "city": city} for city in self.cities]

    @property
    def message(self) -> Message:
        calls = [
            {
                "id": str(number) * 9,  # Some templates insist on nine characters.
                "type": "function",
                "function": {"name": "forecast", "arguments": json.dumps(arguments, ensure_ascii=False)},
            }
            for number, arguments in enumerate(self.arguments)
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}

    @property
    def last_words(self) -> str:
        return self.cities[-1] if self.cities else self.content.strip()


def _echoed(reply: Message) -> Message:
    return reply


def _without_reasoning(reply: Message) -> Message:
    return {key: value for key, value in reply.items() if key != "reasoning_content"}


def _respelling(**style: Any) -> Callable[[Message], Message]:
    def respelled(call: JSON) -> JSON:
        arguments = json.dumps(json.loads(call["function"]["arguments"]), **style)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def client(reply: Message) -> Message:
        calls = reply.get("tool_calls")
        return reply | {"tool_calls": [respelled(call) for call in calls]} if calls else reply

    return client


@dataclass(frozen=True)
class Scenario:
    key: str
    title: str
    lines: tuple[Line, ...]

    thinking: bool | None = None
    """`enable_thinking`. With True the model reasons, if the server can parse that."""

    client: Callable[[Message], Message] = _echoed
    """What the client makes of a reply before it sends it back."""

    @property
    def has_calls(self) -> bool:
        return any(line.cities for line in self.lines)

    @property
    def fields(self) -> JSON:
        fields: JSON = {"tools": TOOLS} if self.has_calls else {}
        return fields | ({} if self.thinking is None else {"chat_template_kwargs": {"enable_thinking": self.thinking}})


_CHAT = (
    # Dropped reasoning is put back only once a reply is long enough to tell the conversation from others.
    Line(
        "They want a plan for the day.",
        "Walk along the river as far as the mill, and take the ferry across to the market while it is still quiet."
        "\n\nThen climb the tower, have lunch on the square, and see the old town.",
    ),
    Line("The evening is still free.", "There is a concert at eight."),
    Line("Nothing is left to plan.", "Enjoy the trip."),
)
_PADDED = tuple(Line(line.reasoning, f" {line.content} \n\n") for line in _CHAT)
_ASK = Line("I must look that up.", cities=("Zürich",))
_ASK_AGAIN = Line("One more place.", cities=("Malmö",))
_ANSWER = Line("The forecast is in.", "It will stay dry.")
_LOOP = (_ASK, _ASK_AGAIN, _ANSWER)
_LOOP_AND_CHAT = (_ASK, _ANSWER, *_CHAT[1:])

SCENARIOS = (
    Scenario("a", "Plain chat", _CHAT),
    Scenario("b", "Replies with whitespace at their edges", _PADDED),
    Scenario("c", "Thinking; the client drops the reasoning", _CHAT, True, _without_reasoning),
    Scenario("d", "Thinking; the client sends the reasoning back", _CHAT, True),
    Scenario("e", "Thinking turned off", _CHAT, False),
    Scenario("f", "A tool loop", _LOOP, True),
    Scenario("fd", "A tool loop; the client drops the reasoning", _LOOP, True, _without_reasoning),
    Scenario("fw", "A tool loop; arguments compacted and escaped", _LOOP, True, _respelling(separators=(",", ":"))),
    Scenario("fk", "A tool loop; arguments reordered", _LOOP, True, _respelling(sort_keys=True, ensure_ascii=False)),
    Scenario("fp", "Two calls in one reply", (Line("Both at once.", cities=("Zürich", "Malmö")), _ANSWER), True),
    Scenario("g", "Chat after a tool loop", _LOOP_AND_CHAT, True),
    Scenario("ge", "Chat after a tool loop, thinking turned off", _LOOP_AND_CHAT, False),
)
