"""Conversations for end-to-end tests."""

import contextlib
import json
import random
import socket
from collections.abc import Iterator
from typing import Any

from benchmarks.support.serving import Endpoint, Warmslot
from warmslot.plugin import JSON, Message

WORDS = """river stone window market letter garden engine winter doctor bridge silver morning forest table
music paper horse island story light water people house number school world night money family""".split()  # noqa: SIM905

# What ChatML puts around a new message, and the last token of the reply before it.
TURN_MARKUP = 13
AS_BARE = ["--threads", "1", "-ctk", "f16", "-ctv", "f16"]
"""For comparing numbers with a bare server's: on build 9222, Warmslot would choose a quantized KV cache."""
QUICK: JSON = {"slots": 2, "context": 2048, "args": ["--threads", "1"]}
# Words at random: they never end, never repeat, and are never broken UTF-8.
ENDLESS: JSON = {"ignore_eos": True, "max_tokens": 1_000_000, "logit_bias": [[f" {word}", 100] for word in WORDS]}
ENDLESS |= {"temperature": 100, "top_k": len(WORDS), "top_p": 1, "min_p": 0}


def prose(seed: int | str, tokens: int) -> str:
    """Each of these words is one token."""
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))


def user(text: Any) -> Message:
    return {"role": "user", "content": text}


def evaluated(answer: JSON) -> int:
    return int(answer["timings"]["prompt_n"])


def reused(answer: JSON) -> int:
    return int(answer["timings"]["cache_n"])


class Conversation:
    def __init__(self, name: int | str, opening: int = 200, system: str | None = None) -> None:
        self.name = name
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._next: int | None = opening

    def ask(self, endpoint: Endpoint, tokens: int = 20, **fields: Any) -> JSON:
        """The first question is the opening. The reply is kept trimmed, as many clients keep it."""
        self.messages.append(user(prose(f"{self.name} {len(self.messages)}", self._next or tokens)))
        self._next = None
        answer = endpoint.chat(self.messages, **fields)
        self.messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"].strip()})
        return answer

    def is_warm(self, endpoint: Endpoint, **fields: Any) -> bool:
        return evaluated(self.ask(endpoint, 20, **fields)) <= 20 + TURN_MARKUP


@contextlib.contextmanager
def hanging_request(endpoint: Endpoint, body: JSON, path: str = "/v1/chat/completions") -> Iterator[socket.socket]:
    """A client that sends a request, reads nothing, and leaves at the end of the block."""
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", endpoint.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield connection


def slot_states(warmslot: Warmslot, model: str = "chat") -> list[str]:
    return [slot["state"] for server in warmslot.status(model)["servers"] for slot in server["slots"]]
