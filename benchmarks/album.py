"""Several questions about each of several pictures, and a large photograph beside a stream."""

import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.support import models, pictures, serving, talk
from benchmarks.tables import markdown

CHAT = "/v1/chat/completions"
CONTEXT = 1024
QUESTIONS = ["What is this?", "What color is it?", "Is it bright?", "Is it a photograph?", "Does it show text?"]
TILE_TOKENS = 64
"""A question alone has fewer, so a request that evaluates this many has encoded its picture."""
SIMILARITIES = [None, 0.9]


@dataclass(frozen=True)
class Album:
    pictures: int
    questions: int
    slots: int

    def play(self, endpoint: Any, name: str) -> list[object]:
        """Each question is a request of its own, with the picture first. They come in a shuffled order."""
        asked = list(itertools.product(range(self.pictures), QUESTIONS[: self.questions]))
        random.Random(0).shuffle(asked)
        waits: dict[int, list[float]] = {}
        encodings = 0
        with endpoint:
            for number, question in asked:
                message = pictures.showing(pictures.noise(number, (8, 6)).resize((640, 480)), question)
                seconds, evaluated = _ask(endpoint, [message])
                waits.setdefault(number, []).append(seconds)
                encodings += evaluated >= TILE_TOKENS
        first = statistics.median(seconds[0] for seconds in waits.values())
        later = [one for seconds in waits.values() for one in seconds[1:]]
        ratios = [f"{first / pick(later):.1f}" for pick in (statistics.median, max)]
        return [name, encodings, f"{first:.2f}", f"{statistics.median(later):.2f}", *ratios]


def compare(album: Album, model: Path, projector: Path, threads: int, root: Path) -> str:
    def proxy(folder: Path) -> Any:
        keys = {"model": model, "mmproj": projector, "slots": album.slots, "context": CONTEXT, "args": ["-t", threads]}
        return serving.Warmslot(folder, keys)

    def bare(similarity: float | None) -> Callable[[Path], Any]:
        flags = ["--mmproj", projector, "-np", album.slots, "-c", album.slots * CONTEXT, "-t", threads]
        flags += [] if similarity is None else ["-sps", similarity]
        return lambda folder: serving.Bare(folder, model, *flags)

    contenders = {"Warmslot": proxy} | {"bare" + (f", `-sps {one}`" if one else ""): bare(one) for one in SIMILARITIES}
    rows = []
    for number, (name, start) in enumerate(contenders.items()):
        (folder := root / str(number)).mkdir()
        rows.append(album.play(start(folder), name))
    header = ["Contender", "Encodings", "First question, s", "Follow-up, s", "Times sooner, median", "At worst"]
    title = f"{album.pictures} pictures, {album.questions} questions each, {album.slots} slots; to the first token:"
    return f"{title}\n\n{markdown(header, rows)}"


def photograph(root: Path) -> str:
    """The stream has a server of its own, so that only the proxy can hold it up."""
    text = talk.QUICK | {"model": models.one_layer_model(), "context": 8192}
    listed = {"chat": text, "see": text | {"mmproj": models.tiny_projector()}}
    image = pictures.noise(0, (1500, 1000)).resize((6000, 4000))
    url = pictures.uri(image, "JPEG", orientation=6, quality=90)
    first = [pictures.showing(pictures.part(url), QUESTIONS[0])]
    later = [*first, {"role": "assistant", "content": "A"}, talk.user(QUESTIONS[1])]
    rows = []
    with serving.Warmslot(root, models=listed, plugins={"loop_guard": False}) as warmslot:
        for name, messages in [("Nothing else", None), ("First turn", first), ("Later turn", later)]:
            # Written beforehand, or this process would hold up its own reading of the stream.
            body = json.dumps({"model": "see", "messages": messages, "max_tokens": 1}).encode()
            work = partial(warmslot.ok, CHAT, body) if messages else partial(time.sleep, 1)
            answer, gaps = _beside_a_stream(warmslot, work)
            decoded = (answer or {}).get("warmslot", {}).get("images_decoded", 0)
            rows.append([name, decoded, f"{1000 * sum(gaps):.0f}", len(gaps), f"{1000 * max(gaps):.0f}"])
    header = ["Beside a stream", "Decodings", "Took, ms", "Tokens streamed meanwhile", "Longest gap, ms"]
    return f"A rotated 24-megapixel JPEG, {len(url) / 1e6:.0f} MB as base64:\n\n{markdown(header, rows)}"


def _ask(endpoint: Any, messages: list[Any]) -> tuple[float, int]:
    """The seconds to the first token, and the prompt tokens evaluated."""
    started = time.perf_counter()
    events = endpoint.events(CHAT, {"messages": messages, "max_tokens": 4, "temperature": 0})
    timed = [(time.perf_counter() - started, event) for event in events]
    shown = (at for at, event in timed if any(one["delta"].get("content") for one in event["choices"]))
    ended, last = timed[-1]
    return next(shown, ended), talk.evaluated(last)


def _beside_a_stream(warmslot: Any, work: Callable[[], Any]) -> tuple[Any, list[float]]:
    stream = warmslot.events("/completion", talk.ENDLESS | {"model": "chat", "prompt": "Once"})
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        times, outcome = [time.perf_counter()], pool.submit(work)
        for _ in stream:
            times.append(time.perf_counter())
            if outcome.done():
                break
    stream.close()
    return outcome.result(), [later - earlier for earlier, later in itertools.pairwise(times)]


def report(threads: int) -> str:
    files = models.vision_model()
    assert files.mmproj
    album = Album(4, 3, 4)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        return f"{compare(album, files.model, files.mmproj, threads, Path(folder))}\n\n{photograph(Path(folder))}"
