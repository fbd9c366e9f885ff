"""One agent's sessions with one endpoint."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from benchmarks.clients.drivers import PAUSE_SECONDS
from benchmarks.clients.sessions.agents import FOLDERS, SESSIONS, Session
from benchmarks.clients.tap import Exchange, counts
from benchmarks.support import serving

Hold: TypeAlias = Callable[[Session, serving.Endpoint], list[Exchange]]
"""Holds a session with an endpoint."""

CONTEXT = 65536
_HERE = Path(__file__).parent
_WORD, _END = 10921, 2
# A model with random weights says one word, which the penalty then forbids, and ends its turn.
_ARGS = [
    *("--threads", 1, "--ctx-size", CONTEXT, "--chat-template-file", _HERE / "template.jinja"),
    *("--override-kv", ",".join(f"{kind}.context_length=int:{CONTEXT}" for kind in ("llama", "qwen35"))),
    *("--logit-bias", f"{_WORD}+200", "--logit-bias", f"{_END}+100", "--presence-penalty", 150, "--repeat-last-n", 1),
]


@dataclass(frozen=True)
class Result:
    """Of every request of a session, side requests included. With a `mark`, of the request before the marked one."""

    prompt_tokens: int = 0
    cached_tokens: int = 0

    requests: tuple[tuple[int, int], ...] = ()
    """The same two figures for each."""

    problem: str | None = None

    @property
    def share(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0


def measure(hold: Hold, sessions: list[Session], model: Path, folder: Path, *, is_bare: bool) -> list[Result]:
    (prompts := folder / "prompts").mkdir(parents=True)
    results: list[Result] = []
    with contextlib.ExitStack() as running:
        for session in sessions:
            if session.restarts or not results:
                running.close()
                endpoint = running.enter_context(_endpoint(model, prompts, is_bare=is_bare))
            results.append(_result(session, hold(session, endpoint), prompts))
            for path in prompts.iterdir():
                path.unlink()
            time.sleep(PAUSE_SECONDS)
    return results


def replay(exchanges: list[Exchange], endpoint: serving.Endpoint) -> list[Exchange]:
    again = []
    for one in exchanges:
        with endpoint.open(one.path, one.request.encode()) as response:
            identity = response.headers.get("X-Request-Id")
            again.append(Exchange(one.path, one.request, response.status, identity, *counts(response.read())))
    return again


def _endpoint(model: Path, prompts: Path, *, is_bare: bool) -> serving.Endpoint:
    if is_bare:
        return serving.Bare(prompts.parent, model, *_ARGS, "--log-prompts-dir", prompts)
    cues = [session.question for session in SESSIONS if session.mark]
    plugins = {"witness": {"path": _HERE / "witness.py", "folder": prompts, "cues": cues}}
    return serving.Warmslot(prompts.parent, {"model": model, "args": _ARGS}, preset="agent", plugins=plugins)


def _result(session: Session, exchanges: list[Exchange], prompts: Path) -> Result:
    if refused := next((one for one in exchanges if one.status != 200), None):
        return Result(problem=f"got {refused.status} from {refused.path}")
    texts = [path.read_text() for path in prompts.glob("*.txt")]
    problem = None
    if not any(session.question in text and session.folder in text for text in texts):
        problem = "no prompt has its question and its folder"
    if others := [name for name in FOLDERS - {session.folder} if any(name in text for text in texts)]:
        problem = f"a prompt holds the folder {others[0]}"
    requests = tuple((one.prompt_tokens, one.cached_tokens) for one in exchanges)
    if session.mark:
        pairs = itertools.pairwise(exchanges)
        found = next(((before, one) for before, one in pairs if re.search(session.mark, one.request)), None)
        if not found:
            return Result(requests=requests, problem="the agent did not send that request")
        before = found[0].prompt_tokens
        return Result(before, min(found[1].cached_tokens, before), requests, problem)
    return Result(sum(total for total, _ in requests), sum(cached for _, cached in requests), requests, problem)
