"""What snapshots cost on models whose state is large: bytes written, and the stall that a save gives another stream."""

import itertools
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import blocks
from benchmarks.support import models, serving, talk
from benchmarks.tables import markdown
from warmslot.plugin import JSON

MB = 1024**2
TURNS = 4
YES: JSON = {"logit_bias": [[" Yes", 100]]}


def _written(proxy: serving.Warmslot) -> list[int]:
    snapshots = proxy.ok("/admin/status")["snapshots"]
    return [snapshots[tier]["written"] for tier in ("memory", "disk")]


def _alternate(proxy: serving.Warmslot, conversations: list[talk.Conversation]) -> list[str]:
    """For each turn: the tokens waited for, and the megabytes written to memory and to disk."""
    before = _written(proxy)
    answers = [one.ask(proxy, 40, **YES) for _ in range(TURNS) for one in conversations]
    sizes = [f"{(now - then) / MB / len(answers):,.0f}" for then, now in zip(before, _written(proxy), strict=True)]
    return [f"{sum(map(talk.evaluated, answers)) / len(answers):.0f}", *sizes]


def large_kv(folder: Path) -> list[str]:
    model = {"model": models.large_kv_model(), "slots": 1, "context": 8192, "args": "-t 2 -fa off -ctk f32"}
    with serving.Warmslot(folder, model, cache={"memory": "512MB"}) as proxy:
        conversations = [talk.Conversation(name, opening=6400) for name in "ab"]
        for one in conversations:
            one.ask(proxy, **YES)
        return ["Two conversations of 300 MB, `cache.memory: 512MB`", *_alternate(proxy, conversations), "-"]


def large_state(folder: Path) -> list[str]:
    """One slot streams throughout, and two conversations share the other."""
    model = {"model": models.large_state_model(), "slots": 2, "context": 8192, "args": "-t 2"}
    with serving.Warmslot(folder, model, cache={"memory": "8GB"}) as proxy:
        conversations = [talk.Conversation(name, opening=600) for name in "ab"]
        times: list[float] = []
        is_done = threading.Event()

        def stream() -> None:
            for _ in proxy.events("/v1/chat/completions", {"messages": [talk.user("Go")], **talk.ENDLESS}):
                times.append(time.perf_counter())
                if is_done.is_set():
                    return

        (reader := threading.Thread(target=stream)).start()
        serving.wait_for(lambda: len(times) > 2, "the stream")
        for one in conversations:
            one.ask(proxy, **YES)
        del times[:-1]
        figures = _alternate(proxy, conversations)
        is_done.set()
        reader.join()
    longest = max(after - before for before, after in itertools.pairwise(times))
    return ["A hybrid with a state of 100 MB", *figures, f"{longest:.2f}"]


def report() -> str:
    rows = []
    for case in (large_kv, large_state):
        with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
            rows.append(case(Path(scratch)))
    header = [
        "Swapping on one slot",
        "Waited tokens a turn",
        "MB to memory",
        "MB to disk",
        "Another stream's longest gap, s",
    ]
    return f"{markdown(header, rows)}\n\n{blocks.report()}"
