"""A configuration that is being imported."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import yaml

from warmslot.config.flag_keys import FlagKeys
from warmslot.llamacpp.options import Options

AskBinary: TypeAlias = Callable[[], Options]
"""Called only when there is no other way to tell what a name stands for, since it may install llama-server."""


@dataclass
class Draft:
    shared: dict[str, Any] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def entry(self, name: str, args: Sequence[str], keys: dict[str, Any]) -> dict[str, Any]:
        """A model's entry, from its server's command line and the `keys` that are known already."""
        flags = FlagKeys.parse(args)
        flags.host = flags.port = None  # They were how the other program reached this server.
        if flags.shared.pop("api_keys", None):
            flags.notes.append("--api-key was for this server alone. Keys for all models go in `api_keys`.")
        entry = {"model": None} | keys
        flags.add_to(entry, name, self.shared)
        self.left_out += [f"{name}: {note}" for note in (*flags.mistakes, *flags.notes)]
        return {key: value for key, value in entry.items() if value not in (None, [], {})}

    def as_yaml(self) -> str:
        def shown(entry: dict[str, Any]) -> dict[str, Any]:
            return entry | ({"args": shlex.join(entry["args"])} if "args" in entry else {})

        for entry in list(self.models.values())[1:]:
            if entry.get("preload") is False and not entry.get("pinned"):
                del entry["preload"]  # Only the first model, and pinned ones, load at start without being told to.
        data = self.shared | {"models": {name: shown(entry) for name, entry in self.models.items()}}
        if "folder_defaults" in data:
            data["folder_defaults"] = shown(data["folder_defaults"])
        text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True, width=1000)
        # Only llama-swap's `${env.NAME}` stood for a variable. Any other `${` is text.
        return re.sub(r"\$\{(env\.)?(?=\w+(?::-[^}]*)?\})", lambda match: "${" if match[1] else "$${", text)
