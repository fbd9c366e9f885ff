"""A batch on a background key: what it costs a person who asks meanwhile, and what the key costs the batch."""

import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import models, talk
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.tables import markdown

SLOTS = 4
ROUNDS = 5
REPLY_TOKENS = 24
KEYS = [{"key": "person", "admin": True}, {"key": "ordinary"}, {"key": "background", "background": True}]


def _first_token(warmslot: Warmslot, seed: str) -> tuple[float, float]:
    """The seconds until a person has it, and those of them in the queue, which are the pause and its save."""
    started = time.perf_counter()
    answer = warmslot.chat([talk.user(talk.prose(seed, 30))])
    return time.perf_counter() - started, warmslot.record(answer)["queued_seconds"]


def _beside_a_batch(warmslot: Warmslot, seed: str) -> tuple[float, float]:
    with contextlib.ExitStack() as replies:
        for number in range(SLOTS):
            body = {"messages": [talk.user(talk.prose(f"{seed} {number}", 10))], **talk.ENDLESS, "stream": True}
            replies.enter_context(warmslot.open("/v1/chat/completions", body, {"Authorization": "Bearer background"}))
        wait_for(lambda: talk.slot_states(warmslot) == ["decode"] * SLOTS, "the batch to fill the slots")
        return _first_token(warmslot, seed)


def _batch_seconds(warmslot: Warmslot, key: str, seed: str) -> float:
    def ask(number: int) -> None:
        messages = [talk.user(talk.prose(f"{seed} {key} {number}", 10))]
        warmslot.chat(messages, {"Authorization": f"Bearer {key}"}, **talk.ENDLESS | {"max_tokens": REPLY_TOKENS})

    started = time.perf_counter()
    with ThreadPoolExecutor(2 * SLOTS) as pool:
        list(pool.map(ask, range(2 * SLOTS)))
    return time.perf_counter() - started


def _round(warmslot: Warmslot, number: int) -> dict[str, float]:
    seconds = {}
    seconds["A person's first token, on an idle server"], _ = _first_token(warmslot, f"idle {number}")
    busy, queued = _beside_a_batch(warmslot, f"busy {number}")
    seconds["With every slot full of background replies"] = busy
    seconds["Of that, the pause and the save"] = queued
    for key in sorted(("ordinary", "background"), reverse=number % 2 == 1):
        warmslot.settle()
        seconds[f"A batch by itself, on the {key} key"] = _batch_seconds(warmslot, key, str(number))
    warmslot.settle()
    return seconds


def report(threads: int = 1) -> str:
    settings = {"model": models.full_model(), "slots": SLOTS, "args": ["--threads", str(threads)]}
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as scratch,
        Warmslot(Path(scratch), settings, key="person", api_keys=KEYS) as warmslot,
    ):
        rounds = [_round(warmslot, number) for number in range(ROUNDS)]
    rows = []
    for measure in rounds[0]:
        values = [one[measure] for one in rounds]
        rows.append([measure, f"{statistics.median(values):.3f}", f"{min(values):.3f} to {max(values):.3f}"])
    return markdown([f"{SLOTS} slots", "Median seconds", "Range"], rows)
