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
TOKEN_BYTES = 32 * 1024
YES: JSON = {"logit_bias": [[" Yes", 100]]}


def _large_kv(folder: Path) -> serving.Warmslot:
    model = {"model": models.large_kv_model(), "slots": 1, "context": 4096, "args": talk.AS_BARE}
    return serving.Warmslot(folder, model)


def _stored(proxy: serving.Warmslot) -> int:
    return sum(path.stat().st_size for path in proxy.state.glob("snapshots/*/*"))


def _written_by_unload(proxy: serving.Warmslot) -> int:
    proxy.ok("/admin/unload", {"model": "chat"})
    return int(proxy.ok("/admin/status")["snapshots"]["disk"]["written"])


def sessions(folder: Path) -> list[str]:
    system = talk.prose("system", 3000)
    with _large_kv(folder) as proxy:
        answers = [talk.Conversation(number, 300, system).ask(proxy, **YES) for number in range(6)]
    distinct = 3000 + sum(answer["usage"]["prompt_tokens"] - 3000 for answer in answers)
    ratio = _stored(proxy) / (distinct * TOKEN_BYTES)
    return ["On disk: six sessions on a system prompt of 3,000 tokens, over the distinct bytes", f"{ratio:.2f}"]


def restarts(folder: Path) -> list[str]:
    conversation = talk.Conversation("growing", 3000)
    written = 0
    for _ in range(6):
        with _large_kv(folder) as proxy:
            answer = conversation.ask(proxy, 60 - talk.TURN_MARKUP, **YES)
            written += _written_by_unload(proxy)
    ratio = written / (answer["usage"]["prompt_tokens"] * TOKEN_BYTES)
    return ["Written: 3,000 tokens that grow by 2%, over five restarts, over the distinct bytes", f"{ratio:.2f}"]


def huge_kv_model() -> Path:
    """Its KV cache takes 2 MB a token."""
    geometry = model_builders.Geometry(layers=32, width=32, inner=32, heads=128, kv_heads=128, head=128)
    return models.built("huge-kv.gguf", lambda path: model_builders.llama(models.full_model(), path, geometry))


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
    model = {"model": huge_kv_model(), "slots": 1, "context": 1280, "args": talk.AS_BARE}
    conversation = talk.Conversation("huge", 1000)
    samples: list[int] = []
    with serving.Warmslot(folder, model) as proxy, _sampling_memory(proxy, samples):
        conversation.ask(proxy, **YES)
        size = _written_by_unload(proxy)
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
