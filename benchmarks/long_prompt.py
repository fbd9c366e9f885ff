"""A long prompt on the full model: what it costs a short chat and a running stream, and what yielding costs it."""

import itertools
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.support import models, serving, talk
from benchmarks.tables import markdown

PROMPT_TOKENS = 4000
ROUNDS = 3


def _seconds(endpoint: serving.Endpoint, text: str, **fields: Any) -> float:
    started = time.perf_counter()
    endpoint.chat([talk.user(text)], **fields)
    return time.perf_counter() - started


def _alone(endpoint: serving.Endpoint, seed: str) -> float:
    return _seconds(endpoint, talk.prose(seed, PROMPT_TOKENS))


def _short_chat(endpoint: serving.Endpoint, seed: str, delay: float) -> float:
    """Its share of the long prompt's time."""
    with ThreadPoolExecutor(1) as client:
        long = client.submit(_alone, endpoint, seed)
        time.sleep(delay)
        return _seconds(endpoint, f"{seed} Hello", **talk.ENDLESS | {"max_tokens": 16}) / long.result()


def _longest_gap(endpoint: serving.Endpoint, seed: str) -> float:
    times, is_done = [], threading.Event()

    def stream() -> None:
        for _ in endpoint.events("/v1/chat/completions", {"messages": [talk.user(f"{seed} Go")], **talk.ENDLESS}):
            times.append(time.perf_counter())
            if is_done.is_set():
                return

    (reader := threading.Thread(target=stream)).start()
    serving.wait_for(lambda: len(times) > 2, "the stream")
    _alone(endpoint, seed)
    is_done.set()
    reader.join()
    return max(after - before for before, after in itertools.pairwise(times))


def report(threads: int) -> str:
    args, model = ["--threads", str(threads)], models.full_model()
    layout = ["-np", "2", "-c", "16384", *args]
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as scratch,
        serving.Warmslot(Path(scratch), {"model": model, "slots": 2, "context": 8192, "args": args}) as warmslot,
        serving.Bare(Path(scratch), model, *layout) as bare,
        serving.Bare(Path(scratch), model, *layout, "-b", 128) as tuned,
    ):
        endpoints = [warmslot, bare, tuned]
        rounds = [[_alone(endpoint, f"alone {number}") for endpoint in endpoints] for number in range(ROUNDS)]
        alone = [statistics.median(column) for column in zip(*rounds, strict=True)]
        shares = [_short_chat(endpoint, "chat", alone[1] / 5) for endpoint in endpoints]
        gaps = [_longest_gap(endpoint, "stream") for endpoint in endpoints]
    rows = [
        [f"A prompt of {PROMPT_TOKENS:,} tokens alone, s", *(f"{seconds:.1f}" for seconds in alone)],
        ["A chat of 16 tokens beside it, as a share of its time", *(f"{share:.0%}" for share in shares)],
        ["A running stream's longest gap, s", *(f"{gap:.2f}" for gap in gaps)],
    ]
    return markdown(["Measure", "Warmslot", "Bare", "Bare, `-b 128`"], rows)
