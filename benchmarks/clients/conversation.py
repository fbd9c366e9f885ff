"""One client's conversation with one endpoint."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.clients import play
from benchmarks.clients.drivers import PAUSE_SECONDS, Driver
from benchmarks.clients.tap import Exchange, Tap
from benchmarks.support import serving
from warmslot.plugin import JSON

COMMAND_SECONDS = 300


@dataclass(frozen=True)
class FollowUp:
    prompt_tokens: int
    cached_tokens: int

    is_cold: bool
    """Whether it reused less than the prompt before, allowing for reasoning that the template has dropped."""

    miss: JSON | None = None
    """Warmslot's own account of tokens that it evaluated twice."""


@dataclass
class Outcome:
    problem: str | None = None
    paths: list[str] = field(default_factory=list)
    follow_ups: list[FollowUp] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


def converse(driver: Driver, programs: Path, plugins: JSON | None) -> Outcome:
    """With `plugins` the endpoint is Warmslot, and with None a bare server. Both have their defaults otherwise."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = play.write_model(folder / "play.gguf", driver.call)
        endpoint: serving.Endpoint
        if plugins is None:
            endpoint = serving.Bare(folder, model, "--ctx-size", play.CONTEXT, *play.ARGS)
        else:
            settings = {"model": model, "args": ["--ctx-size", play.CONTEXT, *play.ARGS]}
            endpoint = serving.Warmslot(folder, settings, plugins=plugins)
        tap = Tap(endpoint.port)
        with endpoint, tap.running():
            problem = _drive(driver, programs, tap.url, folder / "home")
            outcome = Outcome(problem or _refusal(tap.exchanges), sorted({one.path for one in tap.exchanges}))
            longest = 0
            for one in tap.exchanges:
                record = {}
                if isinstance(endpoint, serving.Warmslot) and one.status == 200:
                    record = endpoint.record({"id": one.request_id})
                outcome.ignored = sorted({*outcome.ignored, *record.get("notes", {}).get("ignored", ())})
                # Titles and other side requests do not hold the first answer.
                if play.TURNS[0].answer in one.request:
                    is_cold = one.cached_tokens < longest - play.DROPPED_TOKENS
                    outcome.follow_ups.append(
                        FollowUp(one.prompt_tokens, one.cached_tokens, is_cold, record.get("miss"))
                    )
                longest = max(longest, one.prompt_tokens)
    return outcome


def _drive(driver: Driver, programs: Path, url: str, home: Path) -> str | None:
    """What went wrong, if the client did not show every answer."""
    (project := home / "project").mkdir(parents=True)
    env = {"HOME": str(home), "PATH": f"{programs}:{os.environ['PATH']}", "LANG": "C.UTF-8", "DO_NOT_TRACK": "1"}
    shown = ""
    for command in driver.prepare(url, home):
        status, output = run(command, project, env | driver.env)
        if status:
            return f"ended with status {status}: {output[-2000:]}"
        shown += output
        time.sleep(PAUSE_SECONDS)
    missing = [number for number, turn in enumerate(play.TURNS, 1) if turn.answer not in " ".join(shown.split())]
    return f"did not show answer {missing[0]}: {shown[-2000:]}" if missing else None


def run(command: list[str], folder: Path, env: dict[str, str]) -> tuple[int, str]:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(COMMAND_SECONDS)
        finally:
            # Agents leave children behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.wait(), log.read()


def _refusal(exchanges: list[Exchange]) -> str | None:
    return next((f"got {one.status} from {one.path}" for one in exchanges if one.status != 200), None)
