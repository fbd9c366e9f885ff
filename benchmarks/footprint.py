"""What Warmslot itself costs: the time to start, and memory when idle."""

import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.support import models, serving
from benchmarks.tables import markdown


@dataclass(frozen=True)
class Footprint:
    start_seconds: float
    """Until /health first answers. It says 503 then, so loading the model is left out."""

    idle_megabytes: float
    """Resident memory after one request, without llama-server's."""


def measure() -> Footprint:
    model = {"model": models.one_layer_model(), "slots": 4, "context": 4096, "args": ["--threads", "1"]}
    binary = models.llama_server()
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        started = time.perf_counter()
        warmslot = serving.Warmslot(Path(scratch), model, llama_server=binary)
        try:
            serving.wait_for(warmslot.health, "an answer from /health")
            seconds = time.perf_counter() - started
            warmslot.wait_until_ready()
            warmslot.chat([{"role": "user", "content": "Hello"}], max_tokens=8)
            warmslot.settle()
            return Footprint(seconds, psutil.Process(warmslot.process.pid).memory_info().rss / 1e6)
        finally:
            warmslot.stop()


def report(starts: int = 7) -> str:
    runs = [measure() for _ in range(starts)]
    series = {
        "Seconds to the first answer of `/health`": [run.start_seconds for run in runs],
        "Idle resident memory, MB": [run.idle_megabytes for run in runs],
    }
    rows = [[name, f"{statistics.median(values):.2f}", f"{max(values):.2f}"] for name, values in series.items()]
    return markdown(["Measure", "Median", "Worst"], rows)
