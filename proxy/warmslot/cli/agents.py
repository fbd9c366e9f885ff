"""How each coding agent is pointed at an endpoint for one run, with none of its files changed.

Each gets the settings in the form that outranks the user's own. Other users can read a command line, so the
key travels only in the environment.
"""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from warmslot import paths
from warmslot.cli.client import KEY_VARIABLE
from warmslot.errors import SetupError
from warmslot.platform.machine import is_macos

Setup: TypeAlias = tuple[list[str], dict[str, str]]
"""Options, and environment variables."""

MAX_REPLY_TOKENS = 32_000


@dataclass(frozen=True, kw_only=True)
class Target:
    url: str
    key: str
    model: str
    context: int
    vision: bool = False

    args: Sequence[str] = ()
    """The user's own, for the agent."""

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, and their own figure can exceed a local model's context."""
        return min(self.context // 4, MAX_REPLY_TOKENS)


def _claude(target: Target) -> Setup:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    clouds = [f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS")]
    roles = ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers]
    # In its automatic mode, it has the model vet each command with a prompt of over 30,000 tokens.
    options = [] if _has_claude_mode(target.args) else ["--permission-mode", "default"]
    return options, {
        # With this, it passes over the endpoint, key and models in its settings files.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        **dict.fromkeys(roles, target.model),
        **dict.fromkeys(["ANTHROPIC_API_KEY", *clouds], ""),
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens),
    }


def _has_claude_mode(args: Sequence[str]) -> bool:
    """Whether the user has chosen a permission mode, which an option of ours would outrank."""
    if any(arg.startswith(("--permission-mode", "--dangerously-skip-permissions")) for arg in args):
        return True
    given = [arg.removeprefix("--settings=") for arg in args if arg.startswith("--settings=")]
    given += [value for name, value in itertools.pairwise(args) if name == "--settings"]
    own = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    managed = Path("/Library/Application Support/ClaudeCode" if is_macos() else "/etc/claude-code")
    projects = [folder / ".claude" for folder in (Path.cwd(), *Path.cwd().parents)]
    files = [own / "settings.json", managed / "managed-settings.json", *map(Path, given)]
    files += [folder / name for folder in projects for name in ("settings.json", "settings.local.json")]
    texts = list(given)
    for file in files:
        with contextlib.suppress(OSError):
            texts.append(file.read_text(errors="replace"))
    return any('"defaultMode"' in text for text in texts)


def _codex(target: Target) -> Setup:
    provider = {"name": "Warmslot", "base_url": f"{target.url}/v1", "wire_api": "responses", "env_key": KEY_VARIABLE}
    settings = {
        "model": target.model,
        "model_provider": "warmslot",
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.reply_tokens,
        **{f"model_providers.warmslot.{name}": value for name, value in provider.items()},
    }
    # TOML spells strings and numbers as JSON does.
    return [f"--config={name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()], {}


def _opencode(target: Target) -> Setup:
    card = {
        "limit": {"context": target.context, "output": target.reply_tokens},
        "modalities": {"input": ["text", "image"] if target.vision else ["text"], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Warmslot",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {target.model: card},
    }
    variable = "OPENCODE_CONFIG_CONTENT"
    name = f"warmslot/{target.model}"
    settings = _settings(os.environ.get(variable), variable)
    settings.setdefault("provider", {})["warmslot"] = provider
    return [], {variable: json.dumps(settings | {"model": name, "small_model": name})}


def _qwen(target: Target) -> Setup:
    """Only a file can give it the context size. Ours stands in for the system's, and so holds all that is in that."""
    variable = "QWEN_CODE_SYSTEM_SETTINGS_PATH"
    folder = "/Library/Application Support/QwenCode" if is_macos() else "/etc/qwen-code"
    system = Path(os.environ.get(variable) or f"{folder}/settings.json")
    generation = {"contextWindowSize": target.context, "modalities": {"image": target.vision}}
    card = {"id": target.model, "envKey": KEY_VARIABLE, "baseUrl": f"{target.url}/v1", "generationConfig": generation}
    settings = _settings(system.read_text("utf-8-sig") if system.exists() else None, str(system))
    text = json.dumps(settings | {"modelProviders": {"openai": [card]}})
    ours = paths.home() / "launch" / f"qwen-{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    if not ours.exists():
        ours.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        ours.write_text(text)
    env = {variable: str(ours), "QWEN_CODE_MAX_OUTPUT_TOKENS": str(target.reply_tokens)}
    env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"] = os.environ.get(
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH", str(system.with_name("system-defaults.json"))
    )
    return ["--auth-type=openai", f"--model={target.model}"], env


def _settings(text: str | None, source: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text or "{}"))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{source} must be a JSON object with no comments, to be added to: {error}") from None


class Agent(NamedTuple):
    package: str
    configure: Callable[[Target], Setup]

    first_prompt: int
    """About how many tokens its first request has, in an empty folder."""


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude, 13_000),
    "codex": Agent("@openai/codex", _codex, 8_500),
    "opencode": Agent("opencode-ai", _opencode, 7_500),
    "qwen": Agent("@qwen-code/qwen-code", _qwen, 15_000),
}
