"""Mixed requests from many clients, while servers are killed and frozen, clients leave, the configuration changes
and snapshots are damaged.

The model is the puppet. Each conversation's system message is a script of random letters, and every reply is read
from that message's KV state, at a place that the prompt's length fixes. So a reply is either exactly right, or shows
that a slot held something wrong.
"""

import asyncio
import contextlib
import itertools
import random
import string
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import orjson
import psutil
import typer

from benchmarks.support import forcing, serving
from benchmarks.tables import markdown
from warmslot.cli.template_check import scripted_model
from warmslot.plugin import JSON

SCRIPT_LETTERS = 400
REPLY_TOKENS = 8
TURNS = 6
HEADER_TOKENS = 1 + len("<|system|>\n")
CLEAR_ERRORS = ("server_lost", "request_crashes_server", "queue_full")
REQUEST_SECONDS = 240
"""A request that takes longer counts as hung."""


@dataclass
class Findings:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    leaks: list[str] = field(default_factory=list)


class Client:
    def __init__(self, session: aiohttp.ClientSession, number: int, seed: int, findings: Findings) -> None:
        self._session = session
        self._key = f"key-{number % 2}"
        self._random = random.Random(f"{seed} {number}")
        self._findings = findings

    async def run(self, requests: int) -> None:
        for number in range(requests):
            if number % TURNS == 0:
                self._script = "".join(self._random.choices(string.ascii_lowercase, k=SCRIPT_LETTERS))
                self._messages = [{"role": "system", "content": scripted_model.cue(self._script, "")}]
            messages = [*self._messages, {"role": "user", "content": f"Turn {number}"}]
            try:
                async with asyncio.timeout(REQUEST_SECONDS):
                    outcome = await self._ask(messages)
            except (TimeoutError, aiohttp.ClientError, LookupError, ValueError) as error:
                self._findings.wrong.append(outcome := f"no clear end: {error!r}")
            self._findings.outcomes[outcome] += 1

    async def _ask(self, messages: list[JSON]) -> str:
        kind = self._random.choices(["whole", "stream", "messages", "leaves"], [4, 4, 1, 1])[0]
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0, "model": "chat"}
        if kind == "leaves":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._random.expovariate(3)):
                    await self._post(
                        "/v1/chat/completions", body | {"max_tokens": 100, "stream": self._random.random() < 0.5}
                    )
            return "the client left"
        if kind == "messages":
            events = await self._post(
                "/v1/messages", body | {"system": messages[0]["content"], "messages": messages[1:]}
            )
        else:
            streaming = {"stream": True, "stream_options": {"include_usage": True}} if kind == "stream" else {}
            events = await self._post("/v1/chat/completions", body | streaming)
        if error := events[-1].get("error"):
            code = error.get("code") or ("server_lost" if "stopped answering" in error["message"] else error["message"])
            code = "request_crashes_server" if "llama-server died" in code else code
            if code not in CLEAR_ERRORS:
                self._findings.wrong.append(f"unexpected error: {error}")
            return f"error: {code}"
        return self._judge(messages, *_read(events))

    def _judge(self, messages: list[JSON], text: str, prompt_tokens: int) -> str:
        place = prompt_tokens - scripted_model.REACH - HEADER_TOKENS
        if text != (expected := self._script[place : place + REPLY_TOKENS]):
            self._findings.wrong.append(f"{text!r} in place of {expected!r}")
            return "wrong"
        self._messages = [*messages, {"role": "assistant", "content": text}]
        return "right"

    async def _post(self, path: str, body: JSON) -> list[JSON]:
        async with self._session.post(path, json=body, headers={"x-api-key": self._key}) as response:
            if response.content_type == "application/json":
                return [await response.json()]
            return [orjson.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]


def _read(events: list[JSON]) -> tuple[str, int]:
    usage = events[-1]["usage"]
    if "content" in events[-1]:
        return "".join(block["text"] for block in events[-1]["content"]), usage["input_tokens"] + usage[
            "cache_read_input_tokens"
        ]
    changes = [choice.get("delta") or choice.get("message") or {} for event in events for choice in event["choices"]]
    return "".join(change.get("content") or "" for change in changes), usage["prompt_tokens"]


class Saboteur:
    """It touches only the processes and files of the Warmslot that it is given."""

    def __init__(self, warmslot: serving.Warmslot, seed: int) -> None:
        self._warmslot = warmslot
        self._random = random.Random(seed)
        words = warmslot.servers()[0].cmdline()
        self._snapshots = Path(words[words.index("--slot-save-path") + 1])
        self.faults: dict[str, Callable[[], bool]] = {
            "server killed": lambda: self._signal(psutil.Process.kill),
            "plugins reloaded": self._change_plugins,
            "server frozen": lambda: self._signal(psutil.Process.suspend),
            "snapshots damaged": self._damage,
            "servers reconfigured": self._change_servers,
        }

    def _signal(self, act: Callable[[psutil.Process], None]) -> bool:
        with contextlib.suppress(IndexError, psutil.Error):
            act(self._random.choice(self._warmslot.servers()))
            return True
        return False

    def _change_plugins(self) -> bool:
        self._warmslot.config["plugins"] = {"affinity": {"half_life": self._random.randrange(100, 10**6)}}
        self._warmslot.save_config()
        return True

    def _change_servers(self) -> bool:
        self._warmslot.config["models"]["chat"]["max_memory"] = f"{self._random.randrange(2000, 10**6)}MB"
        self._warmslot.save_config()
        return True

    def _damage(self) -> bool:
        damaged = False
        for path in sorted(self._snapshots.glob("*.kv")):
            # Until a snapshot has been checksummed, nothing can tell damage from what the server wrote.
            with contextlib.suppress(OSError):
                if (status := path.stat()).st_mtime < time.time() - 0.5 and self._random.random() < 0.5:
                    with path.open("r+b") as file:
                        file.seek(status.st_size // 4)
                        file.write(bytes(status.st_size // 2))
                        if self._random.random() < 0.5:
                            file.truncate()
                    damaged = True
        return damaged


def run(requests: int, clients: int, seed: int, *, every: int = 40) -> Findings:
    """One fault is dealt for `every` so many requests."""
    findings = Findings()
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
        model = forcing.scripted(Path(scratch), "steady", 1024) | {"slots": 4, "replicas": 2, "hang_seconds": 2}
        with serving.Warmslot(Path(scratch), model, api_keys=["key-0", "key-1"], key="key-0") as warmslot:
            warmslot.chat([{"role": "user", "content": "Hello"}])
            warmslot.settle()
            # The connection that asks for the status may not be closed yet when descriptors are counted.
            counts = [_holdings(warmslot) for _ in range(10)]
            before = counts[-1] | {"descriptors": min(one["descriptors"] for one in counts)}
            asyncio.run(_storm(warmslot, findings, -(-requests // clients), clients, seed, every))
            try:
                serving.wait_for(lambda: not _leaks(before, warmslot), "all to be given back")
            except AssertionError:
                findings.leaks = _leaks(before, warmslot)
            children = psutil.Process(warmslot.process.pid).children(recursive=True)
        findings.leaks += [f"process {child.pid} outlived Warmslot" for child in children if serving.is_alive(child)]
        findings.wrong += ["a traceback in the log: " + part[:2000] for part in warmslot.log.split("Traceback")[1:]]
    return findings


async def _storm(
    warmslot: serving.Warmslot, findings: Findings, each: int, clients: int, seed: int, every: int
) -> None:
    faults, due = itertools.cycle(Saboteur(warmslot, seed).faults.items()), every
    async with aiohttp.ClientSession(warmslot.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        running = asyncio.gather(*(Client(session, number, seed, findings).run(each) for number in range(clients)))
        while not running.done():
            await asyncio.sleep(0.02)
            if findings.outcomes.total() >= due:
                name, deal = next(faults)
                findings.faults[name] += deal()
                due += every
        await running


def _holdings(warmslot: serving.Warmslot) -> dict[str, int]:
    process, status = psutil.Process(warmslot.process.pid), warmslot.ok("/admin/status")
    model = status["models"]["chat"]
    slots = [slot for server in model.get("servers", ()) for slot in server["slots"]]
    return {
        "busy slots": sum(slot["state"] != "idle" for slot in slots),
        "requests in flight": model["in_flight"],
        "tasks": status["tasks"],
        "descriptors": process.num_fds(),
        "processes": len(process.children(recursive=True)),
    }


def _leaks(before: dict[str, int], warmslot: serving.Warmslot) -> list[str]:
    return [
        f"{name}: {before[name]}, then {count}" for name, count in _holdings(warmslot).items() if count > before[name]
    ]


def main(seed: int = 1) -> None:
    findings = run(2048, 64, seed)
    rows = [*findings.outcomes.most_common(), *((f"Fault: {name}", n) for name, n in findings.faults.items())]
    rows += [("Wrong replies, unclear ends and tracebacks", len(findings.wrong)), ("Leaks", len(findings.leaks))]
    print(markdown(["Of 2,048 requests", "Count"], rows), *findings.wrong[:20], *findings.leaks, sep="\n\n")
    sys.exit(bool(findings.wrong or findings.leaks))


if __name__ == "__main__":
    typer.run(main)
