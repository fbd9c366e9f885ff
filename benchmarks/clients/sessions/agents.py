"""The sessions, and running one of them with a real agent, started by `warmslot launch`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.clients.conversation import run
from benchmarks.clients.drivers import OPENCODE_OFFLINE

_CODEX_OFFLINE = ["analytics.enabled", "feedback.enabled", "features.plugins", "check_for_update_on_startup"]
ARGUMENTS = {
    "claude": ["--print"],
    "codex": [*(f"--config={name}=false" for name in _CODEX_OFFLINE), "exec"],
    "opencode": ["run"],
    "qwen": ["--prompt"],
}
# Codex defers tools only for the models that it knows, and Warmslot answers to any name.
_CODEX_SEARCHES = '--config=model="gpt-5.5"'
# These take the context for full after one turn.
_CODEX_SUMS_UP = "--config=model_auto_compact_token_limit=2000"
_QWEN_SUMS_UP = {"context": {"autoCompactThreshold": 0.228}}
_OFFLINE = OPENCODE_OFFLINE | {"DO_NOT_TRACK": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
_QWEN_OFFLINE = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}


@dataclass(frozen=True)
class Session:
    folder: str
    question: str

    column: str | None = None
    """Its heading, if it is reported."""

    restarts: bool = False

    mark: str | None = None
    """If set, the model answers with a search for a tool, and only the first request that matches this counts."""


SESSIONS = (
    Session("heron-api", "Which bird flies furthest?"),
    Session("heron-api", "Name a fish that can climb.", "Second session"),
    Session("heron-api", "How long does a tortoise live?", "After a restart", restarts=True),
    Session("otter-site", "What does an otter eat?", "Another folder"),
    Session("otter-site", "Find a tool.", "After a tool is found", mark='"(tool_reference|tool_search_output|tool)"'),
    SUMMARY := Session(
        "otter-site", "Look for notes.", "A summary", mark="detailed summary|COMPACTION|<state_snapshot>"
    ),
)
FOLDERS = {session.folder for session in SESSIONS}


def sessions_of(agent: str) -> list[Session]:
    """opencode defers no tools, and asks for a summary with the history rewritten as one message."""
    return [session for session in SESSIONS if not (session.mark and agent == "opencode")]


def hold(session: Session, agent: str, programs: list[Path], url: str, home: Path) -> str | None:
    """Returns what the agent showed, if it failed."""
    env = {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ} | _OFFLINE
    env |= {"HOME": str(home), "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]), "LANG": "C.UTF-8"}
    (home / ".qwen").mkdir(parents=True, exist_ok=True)
    (home / ".qwen/settings.json").write_text(json.dumps(_QWEN_OFFLINE | (_QWEN_SUMS_UP if session is SUMMARY else {})))
    if not (project := home / session.folder).exists():
        _make_repository(project, env)
    launch = [sys.executable, "-m", "warmslot", "launch", "--url", url, agent]
    if agent == "codex" and session.mark:
        launch += [_CODEX_SEARCHES, _CODEX_SUMS_UP] if session is SUMMARY else [_CODEX_SEARCHES]
    status, shown = run([*launch, *ARGUMENTS[agent], session.question], project, env)
    if agent == "claude" and session is SUMMARY and not status:
        status, shown = run([*launch, "--continue", "--print", "/compact"], project, env)
    return shown[-2000:] if status else None


def _make_repository(project: Path, env: dict[str, str]) -> None:
    """Each has a branch, a file and a commit of its own, since agents describe those too."""
    project.mkdir()
    (project / f"{project.name}.md").write_text("Notes.\n")
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.org"]
    for step in (["init", "-b", f"work/{project.name}"], ["add", "."], ["commit", "-m", f"Start {project.name}"]):
        subprocess.run([*git, *step], cwd=project, env=env, check=True, capture_output=True)
