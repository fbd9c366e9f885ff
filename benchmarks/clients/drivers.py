"""How each client is pointed at an endpoint, and made to ask the questions."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from benchmarks.clients.play import CONTEXT, TURNS
from warmslot.plugin import JSON

PAUSE_SECONDS = 1
QUESTIONS = [turn.question for turn in TURNS]
# They run in the clients' own environments, and are named so that this project's checkers pass them by.
_PROGRAMS = Path(__file__).with_name("programs")
_LOOK_UP = {"name": "look_up", "arguments": {"topic": "Arctic tern"}}

Commands: TypeAlias = list[list[str]]


@dataclass(frozen=True)
class Driver:
    prepare: Callable[[str, Path], Commands]
    """Given the base URL and an empty home folder, it writes the settings and returns what to run."""

    call: JSON | None
    """A call that the client can carry out."""

    env: dict[str, str] = field(default_factory=dict)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _in_turns(first: list[str], later: list[str]) -> Commands:
    return [[*(later if index else first), question] for index, question in enumerate(QUESTIONS)]


def _program(name: str) -> Callable[[str, Path], Commands]:
    return lambda url, _: [["python", "-P", str(_PROGRAMS / f"{name}.py.txt"), url, str(PAUSE_SECONDS), *QUESTIONS]]


def _llm(url: str, home: Path) -> Commands:
    models = [{"model_id": "warmslot", "model_name": "chat", "api_base": url, "supports_tools": True}]
    _write(home / ".config/io.datasette.llm/extra-openai-models.yaml", json.dumps(models))
    return _in_turns(["llm", "-m", "warmslot", "-T", "llm_version"], ["llm", "-c"])


def _aider(url: str, home: Path) -> Commands:
    facts = {"max_input_tokens": CONTEXT, "litellm_provider": "openai", "mode": "chat"}
    _write(home / ".aider.model.metadata.json", json.dumps({"openai/chat": facts}))
    command = ["aider", "--model", "openai/chat", "--openai-api-base", url, "--openai-api-key", "none"]
    command += ["--no-git", "--no-pretty", "--no-analytics", "--no-check-update", "--no-show-release-notes"]
    command += ["--no-show-model-warnings", "--restore-chat-history", "--message"]
    return _in_turns(command, command)


def _opencode(url: str, home: Path) -> Commands:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": url}, "models": {"chat": {}}}
    settings = {"provider": {"warmslot": provider}, "model": "warmslot/chat", "autoupdate": False, "share": "disabled"}
    _write(home / ".config/opencode/opencode.json", json.dumps(settings))
    _write(home / "project/guide.txt", "The guide agrees about the Arctic tern.\n")
    return _in_turns(["opencode", "run"], ["opencode", "run", "--continue"])


def _codex(url: str, home: Path) -> Commands:
    lines = ['model = "chat"', 'model_provider = "warmslot"', "check_for_update_on_startup = false"]
    lines += ["[model_providers.warmslot]", 'name = "Warmslot"', f'base_url = "{url}"', 'wire_api = "responses"']
    lines += ["[analytics]", "enabled = false", "[feedback]", "enabled = false", "[features]", "plugins = false"]
    _write(home / ".codex/config.toml", "\n".join(lines))
    command = ["codex", "exec", "--skip-git-repo-check"]
    return _in_turns(command, [*command, "resume", "--last"])


_OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
OPENCODE_OFFLINE = {f"OPENCODE_DISABLE_{name}": "true" for name in _OPENCODE_OFF} | {"npm_config_offline": "true"}
DRIVERS = {
    "langchain": Driver(_program("langchain"), _LOOK_UP, {"LANGSMITH_TRACING": "false"}),
    "pydantic-ai": Driver(_program("pydantic_ai"), _LOOK_UP),
    "llm": Driver(_llm, {"name": "llm_version", "arguments": {}}),
    "aider": Driver(_aider, None, {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}),
    "opencode": Driver(
        _opencode,
        {"name": "read", "arguments": {"filePath": "guide.txt"}},
        OPENCODE_OFFLINE,
    ),
    "codex": Driver(_codex, {"name": "exec_command", "arguments": {"cmd": "echo The guide agrees."}}),
}
