"""Clients whose losses have a known cause. Each yields its requests one at a time, so that they can be mixed."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from benchmarks.support.templates import assistant, system, user
from warmslot.bench.prose import paragraphs
from warmslot.plugin import JSON, Message

TURNS = 4


@dataclass(frozen=True)
class Step:
    body: JSON
    reply: str

    cause: str | None = None
    """None for a request that is new, or that only adds to an earlier one."""


@dataclass
class Writer:
    """Sentences of real prose. None is dealt twice, so that two clients share nothing by chance."""

    seed: int
    _deck: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        sentences = {one.strip(".") for text in paragraphs() if text.isascii() for one in text.split(". ")}
        # The reference repeats itself with small changes, and those would be near copies.
        by_start = {one[:24]: one for one in sorted(sentences)}
        self._deck = list({one[-24:]: f"{one}." for one in by_start.values()}.values())
        random.Random(self.seed).shuffle(self._deck)

    def __call__(self, tokens: int) -> str:
        text = self._deck.pop()
        while len(text) < 4.5 * tokens:
            text += f"\n{self._deck.pop()}"
        return text


Client: TypeAlias = Callable[[Writer], Iterator[Step]]
Shape: TypeAlias = Callable[[int, list[Message]], JSON]


def _chat(write: Writer, shape: Shape, cause: str | None, *, first: int = 1, turns: int = TURNS) -> Iterator[Step]:
    """`shape` makes each turn's request from the history. From turn `first` on, that loses tokens to `cause`."""
    history: list[Message] = []
    for turn in range(turns):
        history.append(user(write(70)))
        yield Step(shape(turn, list(history)), reply := write(20), cause if turn >= first else None)
        history.append(assistant(reply))


def _under(write: Writer, instructions: Callable[[int], str], cause: str | None) -> Iterator[Step]:
    return _chat(write, lambda turn, history: {"messages": [system(instructions(turn)), *history]}, cause)


def steady(write: Writer, cause: str | None = None) -> Iterator[Step]:
    rules = write(200)
    return _under(write, lambda turn: rules, cause)


def strangers(write: Writer) -> Iterator[Step]:
    rules = write(200)
    for _ in range(TURNS):
        yield Step({"messages": [system(rules), user(write(60))]}, write(20))


def retrieval(write: Writer) -> Iterator[Step]:
    """Other documents each time, ahead of the same short instruction."""
    instruction = write(30)
    for _ in range(TURNS):
        yield Step({"messages": [user(f"{write(250)}\n{instruction}")]}, "Yes.")


def side_requests(write: Writer) -> Iterator[Step]:
    """An agent's helper has a system prompt of its own, and a chat app quotes the chat to get a title."""
    for step in steady(write):
        yield step
    history = [*step.body["messages"][1:], assistant(step.reply)]
    yield Step({"messages": [system(write(200)), *history, user("Note what you learnt.")]}, "Noted.")
    transcript = "\n".join(f"{one['role']}: {one['content']}" for one in history)
    yield Step({"messages": [user(f"Give this chat a title.\n{transcript}")]}, "Notes")


def rewritten_question(write: Writer) -> Iterator[Step]:
    for step in steady(write):
        yield step
    yield Step({"messages": [*step.body["messages"][:3], user(write(70))]}, "Fine.")


def clock(write: Writer) -> Iterator[Step]:
    rules = write(300)
    return _under(write, lambda turn: f"Current time: 10:{turn:02}\n{rules}", "message")


def notes_block(write: Writer) -> Iterator[Step]:
    head, rules = write(20), write(300)
    return _under(write, lambda turn: f"{head}\n<notes>{write(20)}</notes>\n{rules}", "message")


def lorebook(write: Writer) -> Iterator[Step]:
    head, card = write(60), write(350)
    return _under(write, lambda turn: f"{head}\n{write(60)}\n{card}", "message")


def other_folder(write: Writer) -> Iterator[Step]:
    head, rules = write(100), write(300)
    for number in range(TURNS):
        messages = [system(f"{head}\nWorking directory: /home/ann/project{number}\n{rules}"), user(write(40))]
        yield Step({"messages": messages}, "Done.", "message" if number else None)


def session_id(write: Writer) -> Iterator[Step]:
    """The change is in a user's message."""
    task = write(300)
    for number in range(TURNS):
        body = {"messages": [user(f"Ticket: {7919 * (number + 1)}\n{task}")]}
        yield Step(body, "Done.", "message" if number else None)


def authors_note(write: Writer) -> Iterator[Step]:
    card, note = system(write(100)), system(write(30))

    def shape(turn: int, history: list[Message]) -> JSON:
        return {"messages": [card, *history[:-3], note, *history[-3:]]}

    return _chat(write, shape, "message", first=2, turns=5)


def sliding_window(write: Writer) -> Iterator[Step]:
    card = system(write(100))
    return _chat(write, lambda turn, history: {"messages": [card, *history[-13:]]}, "message", first=7, turns=11)


def edit(write: Writer) -> Iterator[Step]:
    """A word is put before an old question, and the turns after it are dropped."""
    question = write(200)
    yield from _chat(write, lambda turn, history: {"messages": [user(question), *history[1:]]}, None)
    yield Step({"messages": [user(f"Briefly, {question}")]}, "Fine.", "message")


def new_tool(write: Writer) -> Iterator[Step]:
    schema = {"type": "object", "properties": {}}
    tools = [
        {"type": "function", "function": {"name": f"tool{at}", "description": write(30), "parameters": schema}}
        for at in range(TURNS)
    ]
    rules = system(write(200))
    return _chat(write, lambda turn, history: {"messages": [rules, *history], "tools": tools[: turn + 1]}, "tools")


def dropped_reasoning(write: Writer) -> Iterator[Step]:
    history = []
    for turn in range(TURNS):
        history.append(user(write(40)))
        answer = write(130)
        yield Step({"messages": list(history)}, f"<think>{write(40)}</think>{answer}", "template" if turn else None)
        history.append(assistant(answer))


def odd_tokens(write: Writer) -> Iterator[Step]:
    """A model with random weights spells its forced reply in tokens that the tokenizer would not choose."""
    return steady(write, "tokenizer")


def raw_lorebook(write: Writer) -> Iterator[Step]:
    story = write(400)
    for turn in range(TURNS):
        yield Step({"prompt": f"[{write(50)}]\n{story}"}, " So.", "prompt" if turn else None)


def no_cache(write: Writer) -> Iterator[Step]:
    rules = system(write(200))
    return _chat(write, lambda turn, history: {"messages": [rules, *history], "cache_prompt": False}, "requested")


def evicted(write: Writer) -> Iterator[Step]:
    """Two chats take turns. With one slot and no room for a snapshot, each loses all."""
    for pair in zip(steady(write, "eviction"), steady(write, "eviction"), strict=True):
        yield from pair


def far_rewind(write: Writer) -> Iterator[Step]:
    """An old question is replaced, further back than a hybrid model's checkpoints reach."""
    for step in _chat(write, lambda turn, history: {"messages": history}, None, turns=9):
        yield step
    yield Step({"messages": [*step.body["messages"][:6], user(write(40))]}, "Fine.", "server")
