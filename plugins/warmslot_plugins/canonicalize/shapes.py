"""A history's structure without its words, so that one trial rendering answers for every history of that shape."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import orjson

from warmslot.plugin import JSON, Message, preamble_of, reasoning_of, text_of
from warmslot_plugins.canonicalize.probe import call, result, said

_MARK = re.compile(r"Qz\d+z")


class Shape(NamedTuple):
    """Of a step: one message, or a message with calls together with their results."""

    role: str
    text: bool = True
    reasoning: bool = False

    calls: int = 0
    """Two stand for any more."""

    results: int = 0
    cut: bool = False
    """Whether a call's arguments are something other than a JSON object."""

    @classmethod
    def of(cls, step: Sequence[Message]) -> Self:
        first = step[0]
        shape = cls(first["role"][:32], text=bool(first.get("content")), reasoning=bool(reasoning_of(first)))
        calls = calls_of(first)
        if not calls:
            return shape
        kept = min(len(calls), 2)
        results = len(step) - 1
        cut = not all(is_whole(one["function"]) for one in calls)
        return shape._replace(calls=kept, results=kept if results == len(calls) else min(results, 1), cut=cut)

    @property
    def outline(self) -> "Shape":
        """As much as matters to the step after it."""
        return Shape(self.role, not self.calls, calls=min(self.calls, 1), results=min(self.results, 1))

    def sample(self, marks: Iterator[str]) -> list[Message]:
        """A made-up step with a mark in each text that a template should show.

        Reasoning has none, as many templates leave it out by design. Text beside calls is for `omissions`.
        """
        reasoning = {"reasoning_content": "Thought."} if self.reasoning else {}
        if not self.calls:
            text = next(marks) if self.text else ""
            return [result(text) if self.role == "tool" else said(self.role, text) | reasoning]
        ending = "" if self.cut else '"}'
        calls = [call(f'{{"x": "{next(marks)}{ending}', which=which)["tool_calls"][0] for which in range(self.calls)]
        asking = said("assistant", "Aside." if self.text else "") | reasoning | {"tool_calls": calls}
        return [asking, *(result(next(marks), which=which) for which in range(self.results))]


def samples(*shapes: Shape, start: int = 0) -> list[list[Message]]:
    marks = (f"Qz{number}z" for number in itertools.count(start))
    return [shape.sample(marks) for shape in shapes]


def shows_marks(prompt: str, messages: Sequence[Message]) -> bool:
    """Whether the prompt has all the marks of made-up messages, in order."""
    leading = preamble_of(messages)
    places = [prompt.find(mark) for mark in _marks(messages[len(leading) :])]
    # `omissions` mends a template that shows no system text, as some do unless the last message is the user's.
    is_mended = len(leading) == 1 or messages[-1]["role"] != "user"
    has_system = is_mended or all(mark in prompt for mark in _marks(leading))
    return has_system and -1 not in places and places == sorted(places)


def steps(messages: Sequence[Message]) -> Iterator[tuple[int, list[Message]]]:
    """Each with the index of its first message. A result beyond the number of calls is a step of its own."""
    start = 0
    while start < len(messages):
        end = start + 1
        most = min(end + len(calls_of(messages[start])), len(messages))
        while end < most and messages[end]["role"] == "tool":
            end += 1
        yield start, list(messages[start:end])
        start = end


def calls_of(message: Message) -> list[JSON]:
    if message["role"] != "assistant":
        return []
    return message.get("tool_calls") or []


def paired(step: Sequence[Message]) -> list[tuple[JSON, Message | None]]:
    """Each call with its result: the one that has its id, or else the next that answers no other call."""
    calls = calls_of(step[0])
    spare = list(step[1:])

    def take(identity: str | None) -> Message | None:
        for index, one in enumerate(spare):
            if one.get("tool_call_id") == identity:
                return spare.pop(index)
        return None

    named = [take(one.get("id")) for one in calls]
    return [(one, answer or (spare.pop(0) if spare else None)) for one, answer in zip(calls, named, strict=True)]


def is_whole(function: JSON) -> bool:
    try:
        return isinstance(function["arguments"], dict) or isinstance(orjson.loads(function["arguments"]), dict)
    except orjson.JSONDecodeError:
        return False


def _marks(messages: Sequence[Message]) -> list[str]:
    texts = (text_of(message) + str(calls_of(message)) for message in messages)
    return _MARK.findall(" ".join(texts))
