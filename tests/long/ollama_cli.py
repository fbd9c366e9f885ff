"""Ollama's own CLI against Warmslot, and how warm its API keeps a conversation beside OpenAI's."""

import os
import pty
import re
import select
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from benchmarks.contenders.ollama import ollama_program
from benchmarks.isolation import isolate
from benchmarks.support import models
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import prose, user
from warmslot_plugins.ollama import VERSION

TURNS = 6
REPLY_TOKENS = 16
SECONDS = 120
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")
_COMMANDS = [
    (["--version"], VERSION),
    (["list"], "chat:latest"),
    (["show", "chat"], "Q8_0"),
    (["run", "chat", "--verbose", "What is the capital of France?"], "Paris"),
    (["ps"], "chat:latest"),
    (["stop", "chat"], ""),
    (["pull", "chat"], "success"),
    (["run", "absent", "Hello"], "pulls only the models in its configuration"),
]
"""Each with what it must print."""


def main() -> None:
    """Run each command of the CLI, then the same two conversations through each API."""
    cli = ollama_program()
    chat = {"model": models.full_model(), "slots": 1, "context": 2048, "args": ["--threads", "1"]}
    chat["plugins"] = {"parameters": {"set": {"temperature": 0, "max_tokens": REPLY_TOKENS}}}
    models.llama_server()
    isolate()
    configured = {"chat": chat, "other": chat}
    with tempfile.TemporaryDirectory() as folder, Warmslot(Path(folder), models=configured) as warmslot:
        env = {"OLLAMA_HOST": warmslot.url, "HOME": folder, "TERM": "xterm"}
        works = [_command([str(cli), *arguments], env, wanted) for arguments, wanted in _COMMANDS]
        works.append(not warmslot.loaded())
        _converse([str(cli), "run", "chat"], env, ["Name a river.", "Name another.", "Which is longer?"])
        turns = _last_turns(warmslot, 3)
        typer.echo(f"ollama run, in a terminal: (reused, evaluated) {turns}")
        works.append(all(reused > evaluated for reused, evaluated in turns[1:]))
        ours, theirs = (_alternate(warmslot, path) for path in ("/api/chat", "/v1/chat/completions"))
    typer.echo(f"Tokens evaluated in each turn:\n  Ollama's API {ours}\n  OpenAI's API {theirs}")
    raise typer.Exit(not (all(works) and sum(ours) <= sum(theirs)))


def _command(command: Sequence[str], env: dict[str, str], wanted: str) -> bool:
    result = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=SECONDS)
    said = _ESCAPE.sub("", result.stdout + result.stderr).strip()
    typer.echo(f"$ ollama {' '.join(command[1:])}\n{said}\n{'works' if wanted in said else 'FAILS'}\n")
    return wanted in said


def _converse(command: Sequence[str], env: dict[str, str], lines: Sequence[str]) -> None:
    """The CLI holds a conversation only in a terminal."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            for line in (*lines, "/bye"):
                seen = b""
                while b"Send a message" not in seen:
                    if not select.select([ours], [], [], SECONDS)[0]:
                        raise TimeoutError(seen)
                    seen += os.read(ours, 4096)
                os.write(ours, f"{line}\r".encode())
            process.wait(SECONDS)
        finally:
            process.kill()


def _alternate(warmslot: Any, path: str) -> list[int]:
    """Two conversations take turns in one slot. A scope of their own keeps the other API's run out of it."""
    histories = [[{"role": "system", "content": prose(name, 200)}] for name in ("first", "second")]
    for turn in range(TURNS):
        history = histories[turn % 2]
        history.append(user(prose(turn, 20)))
        answer = warmslot.ok(path, {"messages": history, "stream": False}, {"X-Warmslot-Scope": path})
        message = answer.get("message") or answer["choices"][0]["message"]
        history.append({"role": "assistant", "content": message["content"].strip()})
        warmslot.settle()
    return [evaluated for _, evaluated in _last_turns(warmslot, TURNS)]


def _last_turns(warmslot: Any, count: int) -> list[tuple[int, int]]:
    records = warmslot.ok("/admin/requests")["data"][:count]
    return [(one["cached_tokens"], one["prompt_tokens"] - one["cached_tokens"]) for one in reversed(records)]


if __name__ == "__main__":
    typer.run(main)
