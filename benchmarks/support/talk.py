"""Conversations for end-to-end tests."""

import contextlib
import json
import random
import socket

WORDS = """river stone window market letter garden engine winter doctor bridge silver morning forest table
music paper horse island story light water people house number school world night money family""".split()  # noqa: SIM905

# What ChatML puts around a new message, and the last token of the reply before it.
TURN_MARKUP = 13
AS_BARE = ["--threads", "1", "-ctk", "f16", "-ctv", "f16"]
"""For comparing numbers with a bare server's: on build 9222, Warmslot would choose a quantized KV cache."""
QUICK = {"slots": 2, "context": 2048, "args": ["--threads", "1"]}
# Words at random: they never end, never repeat, and are never broken UTF-8.
ENDLESS = {"ignore_eos": True, "max_tokens": 1_000_000, "logit_bias": [[f" {word}", 100] for word in WORDS]}
ENDLESS |= {"temperature": 100, "top_k": len(WORDS), "top_p": 1, "min_p": 0}


def prose(seed, tokens):
    """Each of these words is one token."""
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))


def user(text):
    return {"role": "user", "content": text}


def evaluated(answer):
    return answer["timings"]["prompt_n"]


def reused(answer):
    return answer["timings"]["cache_n"]


class Conversation:
    def __init__(self, name, opening=200, system=None):
        self.name = name
        self.messages = [{"role": "system", "content": system}] if system else []
        self._next = opening

    def ask(self, endpoint, tokens=20, **fields):
        """The first question is the opening. The reply is kept trimmed, as many clients keep it."""
        self.messages.append(user(prose(f"{self.name} {len(self.messages)}", self._next or tokens)))
        self._next = None
        answer = endpoint.chat(self.messages, **fields)
        self.messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"].strip()})
        return answer

    def is_warm(self, endpoint, **fields):
        return evaluated(self.ask(endpoint, 20, **fields)) <= 20 + TURN_MARKUP


@contextlib.contextmanager
def hanging_request(endpoint, body, path="/v1/chat/completions"):
    """A client that sends a request, reads nothing, and leaves at the end of the block."""
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", endpoint.port)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield connection


def slot_states(warmslot, model="chat"):
    return [slot["state"] for server in warmslot.status(model)["servers"] for slot in server["slots"]]
