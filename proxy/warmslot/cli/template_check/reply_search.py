"""Working out how a model that was trained on a template would spell each reply of a scenario.

The template suggests a few spellings. The one that counts is the first that the server parses back.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from warmslot.cli.template_check import scripted_model
from warmslot.cli.template_check.differences import MARKER, PIECE
from warmslot.cli.template_check.scenarios import Line, Scenario
from warmslot.errors import RequestError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import UpstreamError
from warmslot.plugin import JSON, Message, reasoning_of, text_of
from warmslot.text import common_length

_CUE_HERE = "Qz8cue8zQ"
_SYSTEM = {"role": "system", "content": "You plan trips."}


class UnplayableError(Exception):
    """The scenario does not apply to the template. The message says why."""


class UnguessedError(UnplayableError):
    """The scenario may well apply, but how the model would spell a reply was not found."""


@dataclass(frozen=True)
class Step:
    line: Line

    text: str
    """Of the message that the line answers, with the cue at its end."""

    new_tokens: int
    """The template's text after the reply before: all that the step should have to wait for."""

    drift: str | None
    """How the template's text departs from what the slot holds."""


class Conversation:
    """A scenario's history, as its client keeps it."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self.messages: list[Message] = [_SYSTEM]

    def body(self, text: str, *more: Message) -> JSON:
        fields = {"temperature": 0, "max_tokens": scripted_model.REACH, **self._scenario.fields}
        return fields | {"messages": [*self.messages, *self._answers(text), *more]}

    def add(self, text: str, reply: Message) -> None:
        self.messages += [*self._answers(text), self._scenario.client(reply)]

    def _answers(self, text: str) -> list[Message]:
        calls = self.messages[-1].get("tool_calls")
        if not calls:
            return [{"role": "user", "content": text}]
        texts = [*["Sunny."] * (len(calls) - 1), text]
        return [{"role": "tool", "tool_call_id": c["id"], "content": t} for c, t in zip(calls, texts, strict=True)]


def says(reply: Message, line: Line) -> bool:
    try:
        arguments = [json.loads(call["function"]["arguments"]) for call in reply.get("tool_calls") or ()]
    except ValueError:
        return False
    heard = reasoning_of(reply).strip(), text_of(reply).strip(), arguments
    return heard == (line.reasoning, line.content.strip(), line.arguments)


async def search_replies(scenario: Scenario, server: Client) -> list[Step]:
    """`server` must render a last assistant message as a whole turn, not as a prefill."""
    try:
        return await _search(scenario, server)
    except UpstreamError as error:
        # Some templates refuse the ids that the server makes. Warmslot gives them short ones.
        with contextlib.suppress(UpstreamError):
            return await _search(scenario, server, short_ids=True)
        raise UnplayableError(f"the server refuses it: {cause_of(error)}") from None


def cause_of(error: RequestError) -> str:
    """A template's refusal comes after a trace."""
    return error.message.strip().splitlines()[-1].removeprefix("Error: ").removeprefix("Jinja Exception: ")[:120]


async def _search(scenario: Scenario, server: Client, *, short_ids: bool = False) -> list[Step]:
    if scenario.thinking:
        try:
            return await _Rehearsal(scenario, server, short_ids).run(scenario.lines)
        except UnplayableError:
            if not scenario.has_calls:
                raise
    lines = tuple(replace(line, reasoning="") for line in scenario.lines)
    return await _Rehearsal(scenario, server, short_ids).run(lines)


@dataclass(frozen=True)
class _Said:
    line: Line
    text: str
    prompt: str
    raw: str


class _Rehearsal:
    def __init__(self, scenario: Scenario, server: Client, short_ids: bool) -> None:
        self._key = scenario.key
        self._short_ids = short_ids
        self._server = server
        self._conversation = Conversation(scenario)
        self._faithful = Conversation(replace(scenario, client=dict))

    async def run(self, lines: tuple[Line, ...]) -> list[Step]:
        steps: list[Step] = []
        last: _Said | None = None
        for number, line in enumerate(lines):
            text, raw, reply = await self._find_spelling(f"Message {self._key}{number}. ", line)
            prompt = await self._render(self._conversation.body(text))
            new_tokens = _tokens_after(last, await self._render(self._faithful.body(text))) if last else 0
            steps.append(Step(line, text, new_tokens, _drift(last, prompt) if last else None))
            for index, call in enumerate(reply.get("tool_calls", ()) if self._short_ids else ()):
                call["id"] = str(index) * 9
            self._conversation.add(text, reply)
            self._faithful.add(text, reply)
            last = _Said(line, text, prompt, raw)
        return steps

    async def _find_spelling(self, words: str, line: Line) -> tuple[str, str, Message]:
        after = await self._after_cue()
        whole = await self._after_cue(line.message)
        unreasoned = await self._after_cue(replace(line, reasoning="").message)
        for raw in dict.fromkeys(spellings(line, after, whole, unreasoned)):
            tokens = len(raw.encode()) + 1
            try:
                text = words + scripted_model.cue(raw, after)
                body = self._conversation.body(text) | {"max_tokens": tokens + 1}
                answer = await self._server.post("/v1/chat/completions", body)
            except (ValueError, UpstreamError):
                continue
            reply = answer["choices"][0]["message"]
            if says(reply, line) and answer["usage"]["completion_tokens"] == tokens:
                return text, raw, reply
        if any(city not in unreasoned for city in line.cities):
            raise UnplayableError("the template does not show these calls")
        what = "calls" if line.cities else "reasoning" if line.reasoning else "reply"
        problem = f"the server parsed none of the guesses at how this model spells its {what}"
        raise UnguessedError(problem if line.reasoning in whole else f"this reasoning is not shown, and {problem}")

    async def _after_cue(self, *reply: Message) -> str:
        body = self._conversation.body(_CUE_HERE, *reply) | {"add_generation_prompt": not reply}
        _, found, after = (await self._render(body)).rpartition(_CUE_HERE)
        if not found:
            raise UnplayableError("the template leaves out a message")
        return after

    async def _render(self, body: JSON) -> str:
        return str((await self._server.post("/apply-template", body))["prompt"])


def _tokens_after(last: _Said, prompt: str) -> int:
    ending = last.raw[last.raw.rfind(last.line.last_words) :].rstrip()
    rest = prompt[prompt.rfind(last.line.last_words) :]
    return scripted_model.count_tokens(rest) - scripted_model.count_tokens(ending)


def _drift(last: _Said, prompt: str) -> str | None:
    shared = common_length(last.prompt + last.raw, prompt)
    if shared >= len(last.prompt + last.raw):
        return None
    if shared < last.prompt.rfind(last.text) + len(last.text):
        return "earlier turns are rewritten"
    if last.line.reasoning not in prompt:
        return "the reasoning is left out"
    if shared < len(last.prompt):
        return "the generation prompt is not kept"
    return "the call is respelled" if last.line.cities else "the reply is trimmed or respelled"


def spellings(line: Line, after: str, whole: str, unreasoned: str) -> Iterator[str]:
    """Guesses at what a model writes, from how its template shows the same reply afterwards. Likeliest first.

    `after` is the prompt's end, and the others are the same stretch with the reply in place.
    """
    if line.reasoning in whole:
        yield from _unclosed(line, _beyond(after, whole))
    # The model reasons, or closes a block that the prompt opened, though the template never shows it.
    for rest in _unclosed(line, _beyond(after, unreasoned)):
        yield f"{line.reasoning}\n</think>\n\n{rest}"
        yield f"<think>\n{line.reasoning}\n</think>\n\n{rest}"


def _beyond(after: str, turn: str) -> str:
    """What the turn has that the prompt has not, from the start of a word or marker."""
    shared = common_length(after, turn)
    return turn[max((piece.end() for piece in PIECE.finditer(turn) if piece.end() <= shared), default=0) :]


def _unclosed(line: Line, turn: str) -> Iterator[str]:
    """The turn without its end marker, in place of which the model gives an end token."""
    last = turn.rfind(line.last_words)
    if last < 0:
        return
    if not line.cities:
        # A template may trim what the model would not.
        yield turn[:last].removesuffix(line.content.partition(line.last_words)[0]) + line.content
        return
    # Only the parser can tell a call's closing markup from the turn's.
    markers = list(MARKER.finditer(turn, last))[::-1]
    ends = [*(marker.start() for marker in markers), len(turn), *(marker.end() for marker in markers)]
    yield from (turn[:end].rstrip() for end in ends)
