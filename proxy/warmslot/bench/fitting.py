"""Fitting the work to this machine's speed and memory."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from warmslot.bench.cases import AGENTS, TURNS
from warmslot.bench.lineup import Entry
from warmslot.bench.prose import Texts
from warmslot.bench.servers import Subject, bare_server, pool_flags
from warmslot.bench.stage import QUESTION_TOKENS, REPLY_TOKENS, Sizes
from warmslot.errors import SetupError
from warmslot.llamacpp import sizing
from warmslot.llamacpp.binary import Binary
from warmslot.llamacpp.devices import MB, Device, gpus_used
from warmslot.llamacpp.layout import Layout
from warmslot.llamacpp.supervisor import Server
from warmslot.observability.units import size
from warmslot.platform.machine import Memory

FEWEST_TOKENS = 256
MOST_TOKENS = 16384
SHORTEST_LONG_REPLY = 32
LONGEST_LONG_REPLY = 256
LONGEST_PAUSE = 6.0
GROWTH_TOKENS = 1024
"""Room for the turns that follow a conversation's opening."""

# Shares of the time.
_PAUSES = 0.12
_LONG_REPLIES = 0.12
_UNFORESEEN = 0.1
_PROXY_START_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """What a trial of the bare server has shown."""

    build: str
    device: str
    start_seconds: float
    prefill_rate: float
    decode_rate: float


def pool_tokens(tokens: int, conversations: int) -> int:
    return conversations * (tokens + tokens // 8 + GROWTH_TOKENS)


async def fit(
    subject: Subject, binary: Binary, entries: Sequence[Entry], seconds: float, tokens: int | None
) -> tuple[Speeds, Sizes]:
    """The largest sizes at which all entries should run within `seconds`, unless `tokens` names the size."""
    if subject.weights.encoder:
        raise SetupError(f"`{subject.name}` does not chat, and every case is a chat.")
    gpus = gpus_used(binary.gpus, None, subject.flags)
    most = _most_tokens(subject, gpus, max(entry.case.conversations for entry in entries), tokens)
    started = time.monotonic()
    async with bare_server(subject, [*subject.flags, *pool_flags(1, pool_tokens(most, 1))]) as server:
        start_seconds = time.monotonic() - started
        sample = Texts(chars_per_token=4).prose(2 * most)
        ids = (await server.client.post("/tokenize", {"content": sample}))["tokens"]
        # A longer prompt is slower for each token, so the trial grows until it is near the size that its rates allow.
        length = FEWEST_TOKENS // 2
        while True:
            speeds = await _trial(server, ids[:length], gpus, start_seconds)
            left = seconds - (time.monotonic() - started)
            sizes = _sizes(entries, speeds, left, most, len(sample) / len(ids))
            if tokens or 3 * length > sizes.tokens:
                break
            length = min(4 * length, sizes.tokens // 2)
    return speeds, replace(sizes, tokens=tokens or sizes.tokens)


async def _trial(server: Server, prompt: list[int], gpus: Sequence[Device], start_seconds: float) -> Speeds:
    # The reply repeats one token, since any other might end it, or not be text.
    reply = {"n_predict": REPLY_TOKENS, "logit_bias": [[prompt[1], 1000]], "temperature": 0}
    timings = (await server.client.post("/completion", {"prompt": prompt, "cache_prompt": False, **reply}))["timings"]
    return Speeds(
        build=server.build,
        device=", ".join(gpu.description for gpu in gpus) or "CPU",
        start_seconds=start_seconds,
        prefill_rate=timings["prompt_per_second"],
        decode_rate=timings["predicted_per_second"],
    )


def _sizes(entries: Sequence[Entry], speeds: Speeds, seconds: float, most: int, chars_per_token: float) -> Sizes:
    cases = [entry.case for entry in entries]
    pauses = sum(case.pauses for case in cases)
    pause_seconds = min(_PAUSES * seconds / max(pauses, 1), LONGEST_PAUSE)

    # A long reply copies a file of twice its length.
    long_replies = sum(case.long_replies for case in cases)
    token_seconds = 1 / speeds.decode_rate + 2 / speeds.prefill_rate
    long_reply = int(_LONG_REPLIES * seconds / max(long_replies, 1) / token_seconds)
    long_reply = min(max(long_reply, SHORTEST_LONG_REPLY), LONGEST_LONG_REPLY)

    turn_seconds = 2 * QUESTION_TOKENS / speeds.prefill_rate + REPLY_TOKENS / speeds.decode_rate
    left = seconds * (1 - _UNFORESEEN) - pauses * pause_seconds - long_replies * long_reply * token_seconds
    for entry in entries:
        left -= entry.case.starts * (speeds.start_seconds + _PROXY_START_SECONDS * entry.is_warmslot)
        if entry.case.prefills:
            left -= 2 * TURNS * turn_seconds
    tokens = int(left * speeds.prefill_rate / max(sum(case.prefills for case in cases), 1))
    return Sizes(
        tokens=min(max(tokens, FEWEST_TOKENS), most),
        long_reply_tokens=long_reply,
        pause_seconds=round(pause_seconds, 1),
        chars_per_token=chars_per_token,
    )


def _most_tokens(subject: Subject, gpus: Sequence[Device], conversations: int, asked: int | None) -> int:
    """The longest conversation that the model and the free memory allow."""
    weights = subject.weights

    def needed(tokens: int) -> int:
        layout = Layout(AGENTS, unified=True, total=pool_tokens(tokens, conversations))
        return sizing.server_bytes(weights.size, layout, weights.metadata, subject.flags)

    trained = sizing.trained_context(weights.metadata) or 2 * MOST_TOKENS
    free, place = free_memory(weights.size, gpus)
    tokens = asked or MOST_TOKENS
    while not asked and tokens > FEWEST_TOKENS and (pool_tokens(tokens, 1) > trained or needed(tokens) > free):
        tokens = max(tokens * 3 // 4, FEWEST_TOKENS)
    if pool_tokens(tokens, 1) > trained:
        raise SetupError(f"The cases need a context of {pool_tokens(tokens, 1):,}, and the model has {trained:,}.")
    if needed(tokens) > free:
        raise SetupError(
            f"There is no room to measure `{subject.name}`: it needs about {size(needed(tokens))}, and {place} has "
            f"{size(free)} free. Stop what uses it, such as a running Warmslot, or choose a smaller model."
        )
    return tokens


def free_memory(weights: int, gpus: Sequence[Device]) -> tuple[int, str]:
    """A model that the GPUs could hold is measured only there: half on the CPU, it would show nothing of real use."""
    ram = min(psutil.virtual_memory().available, Memory.inspect().limit)
    if not gpus:
        return ram, "this machine's memory"
    on_gpus = MB * sum(gpu.free_megabytes for gpu in gpus)
    if weights < MB * sum(gpu.megabytes for gpu in gpus):
        return on_gpus, "the GPU"
    return on_gpus + ram, "the GPU with this machine's memory"
