"""Generated requests over every field that is passed on, sent to real servers beside a bystander.

The values come from the JSON Schema of the models that check a body, so a field that is added there is tried here.
"""

import collections
import contextlib
import functools
import random
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
import psutil
import typer

from benchmarks import thinker
from benchmarks.largest import peak_megabytes
from benchmarks.support import models, serving
from benchmarks.tables import markdown
from tests.long.costly import GRAMMARS, SCHEMAS
from tests.support import encoders
from warmslot.plugin import JSON, Typed
from warmslot.validation.chat import ChatBody
from warmslot.validation.raw import (
    CompletionBody,
    DecisionBody,
    DetokenizeBody,
    EmbeddingBody,
    InfillBody,
    RerankBody,
    TokenizeBody,
)

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"n_predict": 6}
LARGE = 100_000
"""The length of a large string or array whose model sets no bound."""
SENDERS = 4
CHARACTERS = 2**22
"""Once a body holds this many, its further values are small."""

ROUTES: list[tuple[str, type[Typed], JSON, int]] = [
    ("/v1/chat/completions", ChatBody, {"messages": HELLO, **SHORT}, 8),
    ("/v1/messages", ChatBody, {"messages": HELLO, **SHORT}, 1),
    ("/v1/responses", ChatBody, {"input": "Hello", **SHORT}, 1),
    ("/apply-template", ChatBody, {"messages": HELLO}, 1),
    ("/completion", CompletionBody, {"prompt": "Hello", **SHORT}, 8),
    ("/v1/completions", CompletionBody, {"prompt": "Hello", **SHORT}, 1),
    ("/infill", InfillBody, {"input_prefix": "def ", **SHORT}, 2),
    ("/tokenize", TokenizeBody, {}, 1),
    ("/detokenize", DetokenizeBody, {}, 1),
    ("/v1/embeddings", EmbeddingBody, {"model": "embed", "input": "a"}, 1),
    ("/v1/rerank", RerankBody, {"model": "rank", "query": "a", "documents": ["b"]}, 1),
    ("/v1/systemone", DecisionBody, {"state": "a", "questions": {"a": {"type": "noul"}}}, 1),
]
"""A path, the model of its body, a body that is served, and the route's share of the requests."""

WORDS = ["", "a", " river", "\n", "é", "🙂", "\0", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "(a*)*b", "7"]
NUMBERS = [0, 1, -1, 2, 0.5, 1e-38, 1e-30, -1e-30, 0.99, 40, 100, 1e6, -1e6]
SAMPLERS = ["dry", "top_k", "top_p", "top_n_sigma", "typ_p", "min_p", "temperature", "xtc", "infill", "penalties"]
MEANINGFUL: dict[str, list[Any]] = {
    "role": ["user", "assistant", "system", "tool"],
    "samplers": [*SAMPLERS, "adaptive_p", "ki", "edskypmxta"],
    "grammar": list(GRAMMARS.values()),
    "grammar_type": ["tool_calls"],
    "reasoning_format": ["none", "auto", "deepseek", "deepseek-legacy"],
    "reasoning_effort": ["none", "high"],
    "continue_final_message": ["content", "reasoning_content"],
    "type": ["function", "text", "json_object", "json_schema"],
    **{name: list(SCHEMAS.values()) for name in ("json_schema", "schema", "parameters")},
}
"""Values that the server acts on, for fields whose type alone would never give one."""

FAMILIES = ("dry_", "mirostat", "grammar", "reasoning_", "xtc_", "dynatemp_", "adaptive_", "top_", "n_keep", "tool")
"""The server reads some fields only beside others of their family."""


@functools.cache
def _schema_of(model: type[Typed]) -> JSON:
    return model.model_json_schema()


class Bodies:
    """Most values are valid, and many lie on a bound. A few lie just beyond it, or have another type."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._definitions: JSON = {}
        self._room = 0

    def draw(self) -> tuple[str, JSON]:
        draw = self._random
        path, model, served, _ = draw.choices(ROUTES, [route[-1] for route in ROUTES])[0]
        schema = _schema_of(model)
        self._definitions = schema.get("$defs", {})
        self._room = CHARACTERS
        fields = [name for name in schema["properties"] if name != "model"]
        family = draw.choice(FAMILIES)
        names = draw.sample(fields, min(draw.randint(1, 4), len(fields)))
        names += [name for name in fields if name.startswith(family) and draw.random() < 0.5]
        body = served | {name: self._value(schema["properties"][name], name) for name in names}
        if "n" in body or "n_cmpl" in body:
            body |= SHORT  # Each of 64 choices would otherwise write to the end of the context.
        return path, body | {"stream": draw.random() < 0.3}

    def _value(self, schema: JSON, name: str) -> Any:
        draw = self._random
        if "$ref" in schema:
            return self._value(self._definitions[schema["$ref"].rpartition("/")[2]], name)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            bound = {key: schema[key] for key in schema.keys() & {"maxLength"}}
            return self._value(draw.choice([one for one in options if one != {"type": "null"}]) | bound, name)
        if "const" in schema or "enum" in schema:
            return draw.choice(schema.get("enum") or [schema["const"]])
        kind = schema.get("type")
        if kind is None or draw.random() < 0.01:
            return draw.choice([None, True, -1, 2**63, 1e300, "a", [], [[]], {}, {"a": None}])
        known = [one for one in MEANINGFUL.get(name, ()) if kind == ("string" if isinstance(one, str) else "object")]
        if known and "properties" not in schema and draw.random() < 0.9:
            self._room -= len(str(value := draw.choice(known)))
            return value
        make = {"string": self._text, "array": self._array, "object": self._object, "boolean": self._switch}
        return make.get(kind, self._number)(schema, name)

    def _switch(self, _schema: JSON, _name: str) -> bool:
        return self._random.random() < 0.7

    def _number(self, schema: JSON, _name: str) -> float:
        least: float = schema["exclusiveMinimum"] if "exclusiveMinimum" in schema else schema.get("minimum", -(2**63))
        most: float = schema.get("maximum", 2**63 - 1)
        if self._random.random() < 0.03:
            return float(self._random.choice([least - 1, most + 1]))
        numbers = [one for one in (*NUMBERS, least, most) if least <= one <= most]
        if schema["type"] == "integer":
            numbers = [int(one) for one in numbers]
        return self._random.choice(numbers)

    def _length(self, most: int, cost: int = 1) -> int:
        if self._random.random() > 0.12 or self._room <= 0:
            return min(self._random.randint(1, 3), most)
        return min(self._random.choice([0, most // 16, most, most, most + 1]), self._room // cost)

    def _text(self, schema: JSON, _name: str) -> str:
        word = self._random.choice(WORDS)
        length = self._length(schema.get("maxLength", LARGE))
        self._room -= length
        return word if length <= 3 else (word * (length // max(len(word), 1)))[:length]

    def _array(self, schema: JSON, name: str) -> list[Any]:
        length = self._length(min(schema.get("maxItems", LARGE), LARGE), cost=64)
        self._room -= 64 * length
        if length <= 64:
            return [self._value(schema["items"], name) for _ in range(length)]
        member = self._value(schema["items"], name)
        return [member] * min(length, CHARACTERS // len(str(member) + "  "))

    def _object(self, schema: JSON, name: str) -> JSON:
        if "properties" in schema:
            required = schema.get("required", ())
            chosen = [one for one in schema["properties"] if one in required or self._random.random() < 0.6]
            return {one: self._value(schema["properties"][one], one) for one in chosen}
        members = schema.get("additionalProperties")
        value = self._value(members if isinstance(members, dict) else {}, name)
        length = self._length(schema.get("maxProperties", LARGE), cost=64)
        return dict.fromkeys([self._text({}, name), *map(str, range(length - 1))], value)


@dataclass
class Outcome:
    statuses: collections.Counter[int] = field(default_factory=collections.Counter)
    bystander: collections.Counter[int] = field(default_factory=collections.Counter)
    longest_wait: float = 0
    """The bystander's, in seconds of the chat server's CPU time."""
    ended: int = 0
    """Servers."""
    failed: list[str] = field(default_factory=list)
    """The requests that got a 500, lost their server, or got no answer."""
    peak_megabytes: int = 0


@contextlib.contextmanager
def _warmslot() -> Iterator[Any]:
    marks = [f"tokenizer.ggml.fim_{name}_token_id=int:{300 + at}" for at, name in enumerate(("pre", "suf", "mid"))]
    flags = ["--threads", "1", "--override-kv", ",".join(marks), "--chat-template-file", thinker.TEMPLATE]
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        folder = Path(scratch)
        bert = {"model": encoders.write_bert(folder / "bert.gguf"), "preload": True}
        configured = {
            "chat": {"model": models.tiny_model(), "slots": SENDERS, "context": 256, "args": flags},
            "embed": bert | {"args": ["--threads", "1", "--embeddings"]},
            "rank": bert | {"args": ["--threads", "1", "--rerank"]},
        }
        with serving.Warmslot(folder, models=configured, key="sender", api_keys=_KEYS) as warmslot:
            yield warmslot


_KEYS = [{"key": "sender", "name": "sender", "admin": True}, {"key": "bystander", "name": "bystander"}]


def _cpu_seconds(servers: list[psutil.Process]) -> float:
    seconds = 0.0
    for server in servers:
        with contextlib.suppress(psutil.Error):
            seconds += sum(server.cpu_times()[:2])
    return seconds


def _stand_by(warmslot: Any, outcome: Outcome, done: threading.Event) -> None:
    body = {"messages": HELLO, "max_tokens": 2}
    servers = [server for server in warmslot.servers() if "--chat-template-file" in server.cmdline()]
    while not done.wait(0.5):
        before = _cpu_seconds(servers)
        status, _ = warmslot.call("/v1/chat/completions", body, {"Authorization": "Bearer bystander"})
        outcome.bystander[status] += 1
        outcome.longest_wait = max(outcome.longest_wait, _cpu_seconds(servers) - before)


def _send(warmslot: Any, path: str, body: JSON) -> tuple[int, bytes]:
    """The status is 0 for a request that got no answer."""
    try:
        with warmslot.open(path, orjson.dumps(body)) as response:
            return response.status, response.read()
    except OSError as error:
        return 0, str(error).encode()


def _outline(path: str, body: JSON) -> str:
    return f"{path} " + " ".join(f"{name}={value!r:.60}" for name, value in body.items())


def run(count: int, seed: int) -> Outcome:
    outcome = Outcome()
    bodies = Bodies(seed)
    lock = threading.Lock()
    done = threading.Event()

    def send_one(_number: int) -> None:
        with lock:
            path, body = bodies.draw()
        status, answer = _send(warmslot, path, body)
        with lock:
            outcome.statuses[status] += 1
            if status in (0, 500, 502):
                outcome.failed.append(f"{_outline(path, body)}: {answer[:200]!r}")

    with _warmslot() as warmslot, ThreadPoolExecutor(1) as beside, ThreadPoolExecutor(SENDERS) as senders:
        servers = warmslot.servers()
        bystander = beside.submit(_stand_by, warmslot, outcome, done)
        try:
            list(senders.map(send_one, range(count)))
        finally:
            done.set()
        bystander.result()
        outcome.ended = sum(not serving.is_alive(server) for server in servers)
        outcome.peak_megabytes = peak_megabytes(warmslot)
    return outcome


def main(seed: int = 1, count: int = 5000) -> None:
    outcome = run(count, seed)
    rows = {
        "Requests, by status": dict(sorted(outcome.statuses.items())),
        "Servers that ended": outcome.ended,
        "The bystander's requests, by status": dict(outcome.bystander),
        "The bystander's longest wait, in the server's CPU time": f"{outcome.longest_wait:.2f} s",
        "Warmslot's peak memory": f"{outcome.peak_megabytes} MB",
    }
    print(markdown(["Of generated requests", "Result"], rows.items()), *outcome.failed, sep="\n\n")
    sys.exit(bool(outcome.ended or outcome.failed))


if __name__ == "__main__":
    typer.run(main)
