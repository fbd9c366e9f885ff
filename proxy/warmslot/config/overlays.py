"""What a preset and the command line add to a configuration, before it is checked."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmslot.config.schema import REMOTE_KEYS
from warmslot.config.values import flattened, words


@dataclass(frozen=True)
class Preset:
    model: dict[str, Any]
    """Keys of each local model."""

    plugins: dict[str, dict[str, Any]]


PRESETS = {
    "agent": Preset(
        # An agent's first request alone has up to 16,000 tokens.
        model={"min_context": 32768},
        plugins={
            # Agents put the date and their folder in their system prompt, and move reminders from turn to turn.
            "volatile_text": {"learn": True, "clocks": True, "tags": ["system-reminder"]},
            # A tool loop has no pauses in which to prefill a history without its reasoning.
            "canonicalize": {"keep_reasoning": True},
            # They ask for a summary without their tools.
            "summaries": {"keep_prefix": True},
            # Agents compact their history when they are refused.
            "overflow": {"policy": "error"},
            # Small models write some calls as plain JSON.
            "tool_calls": {"rescue": True},
            "loop_guard": {"max_seconds": 900},
        },
    )
}


def add_preset(data: dict[str, Any]) -> None:
    """Keys that are set already prevail. A value of the wrong shape is left for validation to report."""
    preset = PRESETS.get(str(data.get("preset")))
    if not preset:
        return
    for entry in local_entries(data):
        for key, value in preset.model.items():
            entry.setdefault(key, _inherited(data, entry).get(key, value))
    plugins = data["plugins"] = data.get("plugins") or {}
    if isinstance(plugins, dict):
        for name, settings in copy.deepcopy(preset.plugins).items():
            own = {} if plugins.get(name) in (None, True) else plugins[name]
            plugins[name] = settings | own if isinstance(own, dict) else own


def add_options(data: dict[str, Any], entry: dict[str, Any], context: int | None, flags: Sequence[str]) -> None:
    """The command line prevails: its flags come last, and llama-server takes a flag's last value."""
    if context:
        entry["context"] = context
    if flags:
        own = entry.get("args", _inherited(data, entry).get("args")) or []
        try:
            entry["args"] = [*flattened(words(own)), *flags]
        except ValueError:
            return  # Validation reports it.


def local_entries(data: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of the models that run here, and last `folder_defaults`, which stands for the models of folders."""
    models = data.get("models")
    entries = [*(models.values() if isinstance(models, dict) else ()), folder_defaults(data)]
    return [entry for entry in entries if isinstance(entry, dict) and REMOTE_KEYS.isdisjoint(entry)]


def folder_defaults(data: dict[str, Any]) -> dict[str, Any]:
    if data.get("folder_defaults") is None:
        data["folder_defaults"] = {}
    defaults = data["folder_defaults"]
    return defaults if isinstance(defaults, dict) else {}


def _inherited(data: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """An entry that names no file takes the one of its name in a folder, with the folder's keys."""
    return {} if entry.get("model") else folder_defaults(data)
