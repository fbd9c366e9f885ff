"""What Warmslot itself costs: the time to start, and memory when idle."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support import models, serving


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
