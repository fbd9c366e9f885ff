"""What the disk tier stores and writes, over the distinct bytes, and what a state of 2 GB costs Warmslot."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.support import model_builders, models, serving, talk
from benchmarks.tables import markdown
from warmslot.plugin import JSON

MB = 1024**2
TOKEN_BYTES = 512 * 2 * 4
YES: JSON = {"logit_bias": [[" Yes", 100]]}


def thin_model(layers: int, heads: int) -> Path:
    """It has next to no weights. A token takes 512 bytes of its KV cache for each head of each layer."""
    geometry = model_builders.Geometry(layers=layers, width=32, inner=32, heads=heads, kv_heads=heads, head=128)
    name = f"thin-{layers}x{heads}.gguf"
    return models.built(name, lambda path: model_builders.llama(models.full_model(), path, geometry))


def _serving(folder: Path) -> serving.Warmslot:
    return serving.Warmslot(folder, {"model": thin_model(2, 4), "slots": 1, "context": 4096, "args": talk.AS_BARE})


def _files(proxy: serving.Warmslot) -> dict[tuple[Path, int], int]:
    """The size of each file on disk, under its name and the time of its last write."""
    found = {path: path.stat() for path in proxy.state.glob("snapshots/*/*")}
    return {(path, status.st_mtime_ns): status.st_size for path, status in found.items()}


def sessions(folder: Path) -> list[str]:
    system = talk.prose("system", 3000)
    with _serving(folder) as proxy:
        answers = [talk.Conversation(number, 300, system).ask(proxy, **YES) for number in range(6)]
    distinct = 3000 + sum(answer["usage"]["prompt_tokens"] - 3000 for answer in answers)
    ratio = sum(_files(proxy).values()) / (distinct * TOKEN_BYTES)
    return ["On disk: six sessions on a system prompt of 3,000 tokens, over the distinct bytes", f"{ratio:.2f}"]


def restarts(folder: Path) -> list[str]:
    conversation = talk.Conversation("growing", 3000)
    written: dict[tuple[Path, int], int] = {}
    for _ in range(6):
        with _serving(folder) as proxy:
            answer = conversation.ask(proxy, 60 - talk.TURN_MARKUP, **YES)
        written |= _files(proxy)
    ratio = sum(written.values()) / (answer["usage"]["prompt_tokens"] * TOKEN_BYTES)
    return ["Written: 3,000 tokens that grow by 2%, over five restarts, over the distinct bytes", f"{ratio:.2f}"]


@contextmanager
def _sampling_memory(proxy: serving.Warmslot, samples: list[int]) -> Iterator[None]:
    process = psutil.Process(proxy.process.pid)
    is_done = threading.Event()

    def sample() -> None:
        while not is_done.wait(0.01):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        is_done.set()
        sampler.join()


def peak_memory(folder: Path) -> list[str]:
    model = {"model": thin_model(64, 128), "slots": 1, "context": 768, "args": talk.AS_BARE}
    conversation = talk.Conversation("huge", 485)
    samples: list[int] = []
    with serving.Warmslot(folder, model) as proxy, _sampling_memory(proxy, samples):
        conversation.ask(proxy, **YES)
        proxy.ok("/admin/unload", {"model": "chat"})
        serving.wait_for(lambda: any(proxy.state.glob("snapshots/v1/*.json")), "its snapshot")
        serving.wait_for(lambda: not proxy.ok("/admin/status")["snapshots"]["memory"]["bytes"], "its file to go")
        size = sum(_files(proxy).values())
        if not conversation.is_warm(proxy, **YES):
            raise RuntimeError("The snapshot was not restored.")
    case = f"Warmslot's peak memory while it cuts and joins a state of {size / MB:,.0f} MB"
    return [case, f"{max(samples) / MB:.0f} MB, from {samples[0] / MB:.0f}"]


def report() -> str:
    rows = []
    for case in (sessions, restarts, peak_memory):
        with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
            rows.append(case(Path(scratch)))
    return markdown(["Blocks", "Result"], rows)
