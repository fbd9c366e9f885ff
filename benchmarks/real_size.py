"""Warmslot and the bare server on stand-ins: models with random weights, whose state is as large as a real model's.

A thin stand-in has next to no weights, so a CPU can run it. A whole one also computes as much as the real model.
`python -m benchmarks.real_size NAME FILE` writes a whole one, for `warmslot bench --model FILE` on a GPU.

Attention over a large state is slow on a CPU, so the cases of one model share their servers and conversations.
"""

import asyncio
import contextlib
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import typer
import yaml

from benchmarks.support import model_builders, models
from benchmarks.support.model_builders import Geometry
from warmslot.bench.cases import CASES
from warmslot.bench.fitting import pool_tokens
from warmslot.bench.servers import Bare, Contender, Proxy, Subject, pool_flags
from warmslot.bench.stage import Sizes, Stage, Timing
from warmslot.plugin import Message

_LARGE = Geometry(layers=32, width=4096, context=131072, writes_words=True)
STAND_INS = {
    # Llama 3.1 8B: 128 KiB a token.
    "plain": (model_builders.llama, replace(_LARGE, inner=14336, heads=32, kv_heads=8, head=128)),
    # Qwen3.5 9B: 32 KiB a token, and 50 MiB for the recurrent state and for each checkpoint.
    "hybrid": (
        model_builders.qwen35,
        replace(_LARGE, inner=12288, heads=16, kv_heads=4, head=256, state=128, key_heads=16, value_heads=32),
    ),
    # 1 MiB a token, as a CPU evaluates a state of a given size sooner the fewer tokens it has.
    "wide": (model_builders.llama, replace(_LARGE, inner=14336, heads=64, kv_heads=64, head=128)),
    # About as large as SmolLM2-135M, so a CPU can run it whole.
    "small-hybrid": (model_builders.qwen35, Geometry(layers=24, width=576, inner=1536, writes_words=True)),
}
PAUSE_SECONDS = 6
TURNS = 3
NEWCOMER_TOKENS = 100
"""Of its question, and of its reply."""
CHARS_PER_TOKEN = 4.5
MEASURES: dict[str, Callable[[Timing], float]] = {
    "wait": lambda timing: timing.first_token - timing.prefill,
    "first token": lambda timing: timing.first_token,
    "last token": lambda timing: timing.last_token,
}


class Scene(NamedTuple):
    model: str
    tokens: int
    cases: Callable[[list[Stage]], AsyncIterator[str]]
    slots: int = 1
    flags: str = ""

    tunings: tuple[str, ...] = ()
    """Each is tried on a further bare server."""


def thin(name: str) -> Path:
    build, whole = STAND_INS[name]
    geometry = replace(whole, width=32, inner=32, heads=whole.kv_heads)
    return Path(models.built(f"thin-{name}.gguf", lambda path: build(models.full_model(), path, geometry)))


async def _swaps(stages: list[Stage]) -> AsyncIterator[str]:
    chats = {stage: [stage.conversation(), stage.conversation()] for stage in stages}

    async def open_chats(stage: Stage) -> None:
        for history in chats[stage]:
            for _ in range(3):  # So that a hybrid has its checkpoints.
                await _go_on(stage, history)

    async def take_turns(stage: Stage, *, with_pauses: bool) -> None:
        for turn in range(1 + TURNS):
            if turn and with_pauses:
                await stage.pause()
            timing = await _go_on(stage, chats[stage][turn % 2])
            if turn:  # The first may have had a lull before it.
                stage.run.timings.append(timing)

    async def ask_for_titles(stage: Stage) -> None:
        history = chats[stage][TURNS % 2]
        await _go_on(stage, history)
        for number in range(TURNS):
            await stage.ask([], f"Title number {number}, please.", 2)
            await stage.pause()
            stage.run.timings.append(await _go_on(stage, history))

    await asyncio.gather(*map(open_chats, stages))
    yield await _row("Two chats swap, back to back", "wait", stages, lambda one: take_turns(one, with_pauses=False))
    yield await _row("Two chats swap, after a pause", "wait", stages, lambda one: take_turns(one, with_pauses=True))
    yield await _row("Back to a chat, a pause after a side request", "wait", stages, ask_for_titles)


async def _agents(stages: list[Stage]) -> AsyncIterator[str]:
    yield await _row("Four agents on one system prompt", "first token", stages, CASES["agents"].script)


async def _newcomers(stages: list[Stage]) -> AsyncIterator[str]:
    async def open_chats(stage: Stage) -> None:
        for _ in range(3):
            await stage.ask(stage.conversation())

    async def arrive(stage: Stage) -> None:
        for _ in range(TURNS):
            await stage.measure([], stage.texts.prose(NEWCOMER_TOKENS), NEWCOMER_TOKENS)

    await asyncio.gather(*map(open_chats, stages))
    yield await _row("A new chat beside three idle ones", "last token", stages, arrive)


async def _lone_chat(stages: list[Stage]) -> AsyncIterator[str]:
    yield await _row("A lone chat", "last token", stages, CASES["chat"].script)


SCENES = [
    Scene("wide", 460, _swaps),
    Scene("hybrid", 128, _swaps),
    Scene("hybrid", 512, _agents, slots=4, tunings=("--slot-prompt-similarity 0.9",)),
    Scene("plain", 2000, _newcomers, slots=4),
    Scene("plain", 1000, _newcomers, slots=4, flags="-fa off"),
    Scene("SmolLM2-135M", 128, _lone_chat, slots=4),
]


def report(threads: int) -> str:
    lines = ["| Model | Case | Measure | Warmslot, ms | Bare at its best, ms | Ratio |", "|---|---|---|--:|--:|--:|"]
    for scene in SCENES:
        lines += asyncio.run(play(scene, threads))
    note = f"A wait is the time to the first token, less the server's own prefill. A pause lasts {PAUSE_SECONDS} s."
    return "\n".join([*lines, "", note])


async def play(scene: Scene, threads: int) -> list[str]:
    """Returns its rows. Each is also shown as soon as it is known."""
    sizes = Sizes(
        tokens=scene.tokens, long_reply_tokens=0, pause_seconds=PAUSE_SECONDS, chars_per_token=CHARS_PER_TOKEN
    )
    rows = []
    async with _contenders(scene, threads) as contenders:
        async for row in scene.cases([Stage(contender, sizes) for contender in contenders]):
            rows.append(f"| {scene.model}, {scene.tokens} tokens {scene.flags} {row}")
            print(rows[-1], file=sys.stderr)
    return rows


@contextlib.asynccontextmanager
async def _contenders(scene: Scene, threads: int) -> AsyncIterator[list[Contender]]:
    """Warmslot comes first."""
    file = thin(scene.model) if scene.model in STAND_INS else models.full_model()
    model = {"model": str(file), "args": f"--threads {threads} {scene.flags}"}
    flags = pool_flags(scene.slots, pool_tokens(scene.tokens, scene.slots))
    async with contextlib.AsyncExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        config = scratch / "subject.yaml"
        config.write_text(yaml.safe_dump({"llama_server": str(models.llama_server()), "models": {"subject": model}}))
        subject = Subject.find("subject", config)
        contenders: list[Contender] = [Proxy(subject, flags, scratch)]
        contenders += [Bare(subject, [*flags, *tuning.split()]) for tuning in ("", *scene.tunings)]
        for contender in contenders:
            stack.push_async_callback(contender.stop)
        await asyncio.gather(*(contender.start() for contender in contenders))
        yield contenders


async def _go_on(stage: Stage, history: list[Message]) -> Timing:
    return await stage.ask(history, "Go on.", 2)


async def _row(title: str, measure: str, stages: list[Stage], script: Callable[[Stage], Awaitable[None]]) -> str:
    """The bare servers run first, as what Warmslot does in the lull after its run would disturb them."""
    means = {}
    for stage in reversed(stages):
        stage.run.timings.clear()
        await script(stage)
        means[stage] = statistics.mean(map(MEASURES[measure], stage.run.timings))
    ours = means.pop(stages[0])
    best = min(means.values())
    return f"| {title} | {measure} | {1000 * ours:,.0f} | {1000 * best:,.0f} | {ours / best:.2f} |"


def write_whole(name: str, file: Path) -> None:
    build, geometry = STAND_INS[name]
    build(models.full_model(), file, geometry)


if __name__ == "__main__":
    typer.run(write_whole)
