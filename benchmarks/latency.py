"""What Warmslot adds on a real server: to a warm turn, to the rate of generation, and after a freeze."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.support import models, serving, talk
from benchmarks.tables import markdown
from warmslot.bench.prose import paragraphs
from warmslot.plugin import JSON

TURNS = 40
STREAMS, STREAM_TOKENS, ROUNDS = 4, 100, 7


@contextlib.contextmanager
def _pair(model: Path, *args: object) -> Iterator[list[serving.Endpoint]]:
    """Warmslot and a bare server."""
    words = ["--threads", "1", *map(str, args)]
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        keys = {"model": model, "slots": 4, "context": 4096, "args": words}
        with (
            serving.Warmslot(Path(scratch), keys) as warmslot,
            serving.Bare(Path(scratch), model, "-np", 4, "-c", 4 * 4096, *words) as bare,
        ):
            yield [warmslot, bare]


def warm_turn(template: Path | None) -> list[float]:
    """Each turn is one word, so that the server has next to nothing to do."""
    with _pair(models.one_layer_model(), *(["--chat-template-file", template] if template else [])) as endpoints:
        opening = " ".join(" ".join(paragraphs()).split()[:2100])
        histories: list[list[JSON]] = [[{"role": "system", "content": opening}] for _ in endpoints]
        fields: JSON = {"logit_bias": [[" Yes", 100]], "chat_template_kwargs": {"enable_thinking": False}}
        times: list[list[float]] = [[] for _ in endpoints]
        for turn in range(TURNS):
            for endpoint, history, seconds in zip(endpoints, histories, times, strict=True):
                history.append(talk.user(talk.prose(turn, 1)))
                started = time.perf_counter()
                answer = endpoint.chat(history, **fields)
                seconds.append(time.perf_counter() - started)
                history.append(answer["choices"][0]["message"])
                time.sleep(0.1)
    return [statistics.median(seconds[1:]) for seconds in times]


def generation_rates() -> list[float]:
    def rate(endpoint: serving.Endpoint) -> float:
        def stream(number: int) -> int:
            body = {"messages": [talk.user(f"{number} Go")], **talk.ENDLESS, "max_tokens": STREAM_TOKENS}
            return int(list(endpoint.events("/v1/chat/completions", body))[-1]["timings"]["predicted_n"])

        started = time.perf_counter()
        with ThreadPoolExecutor(STREAMS) as pool:
            return sum(pool.map(stream, range(STREAMS))) / (time.perf_counter() - started)

    with _pair(models.full_model()) as endpoints:
        rounds = [[rate(endpoint) for endpoint in endpoints] for _ in range(1 + ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def recovery_seconds() -> float:
    """From freezing the server to the answer of a request sent just then, with the watchdog's defaults."""
    with (
        tempfile.TemporaryDirectory(prefix="benchmark-") as scratch,
        serving.Warmslot(Path(scratch), {"model": models.full_model()}) as warmslot,
    ):
        warmslot.servers()[0].suspend()
        started = time.perf_counter()
        warmslot.chat([talk.user("Hello")])
        return time.perf_counter() - started


def report(thinking_template: Path) -> str:
    figures = {
        f"A warm turn, {name}, ms": [1000 * seconds for seconds in warm_turn(template)]
        for name, template in (("ChatML", None), (thinking_template.stem, thinking_template))
    }
    figures[f"Tokens a second, {STREAMS} streams"] = generation_rates()
    rows = [[name, f"{ours:.1f}", f"{bare:.1f}", f"{ours / bare:.3f}"] for name, (ours, bare) in figures.items()]
    table = markdown(["Measure", "Warmslot", "Bare", "Ratio"], rows)
    return f"{table}\n\nA frozen server is answering again after {recovery_seconds():.0f} s."
