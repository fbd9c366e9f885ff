"""What people do with a server, as scripts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from warmslot.bench.stage import QUESTION_TOKENS, Stage
from warmslot.plugin import Message

TURNS = 4
"""Requests that are measured in one run of a case."""
AGENTS = 4
DRAFTING = "--spec-type ngram-simple"


@dataclass(frozen=True, kw_only=True)
class Case:
    title: str
    script: Callable[[Stage], Awaitable[None]]
    slots: int = 4

    conversations: int = 1
    """How many the KV cache must hold at once."""

    tunings: tuple[str, ...] = ()
    """Flags that may make the bare server faster here. Each string is tried by itself."""

    drafts: bool = False
    """Whether both servers are also tried with `DRAFTING`."""

    # What one run costs at the most, by which the work is fitted to the time.
    prefills: float = 1
    pauses: int = 0
    starts: int = 1
    long_replies: int = 0


async def _chat(stage: Stage) -> None:
    history = stage.conversation()
    await stage.ask(history)
    for _ in range(2 * TURNS):
        await stage.measure(history)


async def _take_turns(stage: Stage, *, with_pauses: bool = False) -> None:
    histories = [stage.conversation(), stage.conversation()]
    for history in histories:
        await stage.ask(history)
    for turn in range(TURNS):
        if with_pauses:
            await stage.pause()
        await stage.measure(histories[turn % 2])


async def _side_requests(stage: Stage) -> None:
    history = stage.conversation()
    await stage.ask(history)
    for _ in range(TURNS):
        await stage.ask([], f"Give this chat a title.\n\n{history[-2]['content']}")
        await stage.pause()
        await stage.measure(history)


async def _agents(stage: Stage) -> None:
    system = stage.conversation()
    histories = [list(system) for _ in range(AGENTS)]
    task_tokens = max(stage.sizes.tokens // 16, QUESTION_TOKENS)
    await stage.ask(histories[0], stage.texts.prose(task_tokens))
    for history in histories[1:]:
        await stage.measure(history, stage.texts.prose(task_tokens))
    for history in 2 * histories:
        await stage.measure(history)


async def _new_sessions(stage: Stage) -> None:
    system = stage.conversation()
    await stage.ask(list(system))
    for _ in range(TURNS):
        await stage.ask([], stage.texts.prose(stage.sizes.tokens // 4))
        await stage.measure(list(system))


async def _newcomer(stage: Stage) -> None:
    for _ in range(AGENTS - 1):
        await stage.ask(stage.conversation())
    for _ in range(TURNS):
        await stage.measure([], stage.texts.prose(stage.sizes.tokens // 4))


async def _restarts(stage: Stage) -> None:
    history = stage.conversation()
    await stage.ask(history)
    for _ in range(TURNS // 2):
        await stage.restart()
        await stage.measure(history)


async def _file_edits(stage: Stage) -> None:
    tokens = stage.sizes.long_reply_tokens
    for _ in range(TURNS // 2):
        request = f"```python\n{stage.texts.code(2 * tokens)}\n```\n\nRepeat this file, with `self` renamed to `this`."
        await stage.measure([], request, tokens)


async def _stories(stage: Stage) -> None:
    for subject in ("a lighthouse keeper", "a stolen bicycle"):
        history: list[Message] = []
        await stage.measure(history, f"Write a long story about {subject}.", stage.sizes.long_reply_tokens)


_SIMILARITIES = ("--slot-prompt-similarity 0", "--slot-prompt-similarity 0.9")

CASES = {
    "chat": Case(title="One plain chat", script=_chat),
    "swap": Case(title="Two chats take turns", script=_take_turns, slots=1, prefills=2),
    "quiet-swap": Case(
        title="Two chats take turns, with pauses",
        script=lambda stage: _take_turns(stage, with_pauses=True),
        slots=1,
        prefills=2,
        pauses=TURNS,
    ),
    "side": Case(title="A chat with side requests", script=_side_requests, slots=1, pauses=TURNS),
    "agents": Case(
        title="Agents on one system prompt", script=_agents, conversations=AGENTS, tunings=_SIMILARITIES, prefills=3
    ),
    "session": Case(
        title="A new session after other work", script=_new_sessions, slots=1, tunings=_SIMILARITIES[:1], prefills=2.5
    ),
    "newcomer": Case(title="A new chat beside idle ones", script=_newcomer, conversations=AGENTS, prefills=4),
    "restart": Case(title="A chat after a restart", script=_restarts, prefills=2, starts=1 + TURNS // 2),
    "edit": Case(title="A file edit", script=_file_edits, drafts=True, prefills=0, long_replies=TURNS // 2),
    "story": Case(title="Prose", script=_stories, drafts=True, prefills=0, long_replies=2),
}
