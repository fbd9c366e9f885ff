"""One agent's sessions with one endpoint."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from benchmarks.clients.drivers import PAUSE_SECONDS
from benchmarks.clients.sessions.agents import FOLDERS, SESSIONS, Session
from benchmarks.clients.tap import Exchange, counts
from benchmarks.support import serving
from warmslot.plugin import JSON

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
    """Of the request that carries the session's question and the tools."""

    fixed_tokens: int = 0
    """The system prompt and tools as the agent sent them: all before the first user message."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    problem: str | None = None

    @property
    def share(self) -> float:
        return min(self.cached_tokens / self.fixed_tokens, 1) if self.fixed_tokens else 0


def measure(hold: Hold, model: Path, folder: Path, *, is_bare: bool) -> list[Result]:
    (prompts := folder / "prompts").mkdir(parents=True)
    results: list[Result] = []
    with contextlib.ExitStack() as running:
        for session in SESSIONS:
            if session.restarts or not results:
                running.close()
                endpoint = running.enter_context(_endpoint(model, prompts, is_bare=is_bare, learn=session.learn))
            results.append(_result(session, hold(session, endpoint), prompts, endpoint))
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


def _endpoint(model: Path, prompts: Path, *, is_bare: bool, learn: bool) -> serving.Endpoint:
    if is_bare:
        return serving.Bare(prompts.parent, model, *_ARGS, "--log-prompts-dir", prompts)
    plugins: JSON = {"witness": {"path": _HERE / "witness.py", "folder": prompts}}
    plugins |= {"volatile_text": {"learn": True}} if learn else {}
    return serving.Warmslot(prompts.parent, {"model": model, "args": _ARGS}, plugins=plugins)


def _result(session: Session, exchanges: list[Exchange], prompts: Path, endpoint: serving.Endpoint) -> Result:
    if refused := next((one for one in exchanges if one.status != 200), None):
        return Result(problem=f"got {refused.status} from {refused.path}")
    # Titles are asked for with no tools, and other side requests come after the question.
    main = next((one for one in exchanges if session.question in one.request and '"tools":[{' in one.request), None)
    texts = {path: path.read_text() for path in sorted(prompts.glob("*.txt"))}
    if not main:
        return Result(problem="sent no request with the question and tools")
    if main.request_id:
        own, given = (prompts.joinpath(main.request_id + kind).read_text() for kind in (".txt", ".given"))
    else:
        own = given = next(text for text in texts.values() if session.question in text and "<offered>" in text)
    problem = None if session.folder in own else "its prompt lacks its own folder"
    if others := [name for name in FOLDERS - {session.folder} if any(name in text for text in texts.values())]:
        problem = f"a prompt holds the folder {others[0]}"
    fixed = endpoint.ok("/tokenize", {"content": given.partition("<|im_start|>user")[0]})["tokens"]
    return Result(len(fixed), main.prompt_tokens, main.cached_tokens, problem)
