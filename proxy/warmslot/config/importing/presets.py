"""The presets of llama-server's router: an INI file, in a dialect that `configparser` does not read."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warmslot.config.importing.draft import Draft
from warmslot.config.mistakes import ConfigError, Mistake
from warmslot.llamacpp.options import Option, Options

DEFAULTS = "*"
ROUTER_MAX_MODELS = 4
_Section = dict[str, tuple[int, str]]
"""Each key's line and value."""


def convert(path: Path, text: str, options: Options, overrides: Sequence[str] = ()) -> Draft:
    """`overrides` is the router's own command line, which beats the file."""
    draft = Draft({"max_loaded_models": ROUTER_MAX_MODELS})
    sections = _sections(path, text)
    shared = _settings(path, sections.pop(DEFAULTS, {}), options, draft)
    for name, section in {**sections, DEFAULTS: {}}.items():
        settings = shared | _settings(path, section, options, draft)
        keys: dict[str, Any] = {"preload": bool(settings.pop("preload", None))}
        entry = draft.entry(name, [*(word for words in settings.values() for word in words), *overrides], keys)
        if name == DEFAULTS:
            entry = {key: value for key, value in entry.items() if value and key not in ("model", "aliases")}
            draft.shared |= {"folder_defaults": entry} if entry else {}
        elif "model" not in entry and "/" in name:
            draft.models[name] = {"model": f"hf:{name}"} | entry
        elif "model" in entry or name != "default":
            draft.models[name] = entry
    draft.left_out = list(dict.fromkeys(draft.left_out))
    return draft


def _settings(path: Path, section: _Section, options: Options, draft: Draft) -> dict[Option | str, list[str]]:
    """By option, so that `c` in a section replaces `ctx-size` in the defaults."""
    settings: dict[Option | str, list[str]] = {}
    for key, (line, value) in section.items():
        try:
            if not value:
                raise ValueError(f"`{key}` has no value")
            if value.count('"') % 2:
                raise ValueError(f"`{key}` has an open quotation. `;` and `#` start a comment even inside one.")
            if key.lower() == "load-on-startup":
                settings["preload"] = Option((key,), (), "", None, "").words(value)
            elif key.lower() == "stop-timeout":
                raise ValueError("stop-timeout: Warmslot ends a server once its slots are saved")
            else:
                option, words = options.setting(key if key in options else key.lower(), value)
                settings[option] = words
        except ValueError as error:
            draft.left_out.append(f"{path}:{line}: {error}")
    return settings


def _sections(path: Path, text: str) -> dict[str, _Section]:
    sections: dict[str, _Section] = {}
    name = "default"
    mistakes = []
    for number, whole in enumerate(text.splitlines(), 1):
        line = re.split(r"[;#]", whole)[0].strip()  # As in the router, a comment may start inside a value.
        if header := re.fullmatch(r"\[\s*(.+?)\s*\]", line):
            name = header[1]
            sections[name] = {}
        elif setting := re.fullmatch(r"([\w.-]+)\s*=\s*(.*)", line):
            # The router would keep quotation marks around a value, which nobody who writes them means.
            value = re.sub(r"""^"([^"]*)"$|^'([^']*)'$""", r"\1\2", setting[2])
            if setting[1].lower() != "version":
                sections.setdefault(name, {})[setting[1].lstrip("-")] = number, value
        elif line:
            mistakes.append(Mistake((), f"expected `[name]` or `key = value`, not `{line[:80]}`", str(path), number))
    if mistakes:
        raise ConfigError(mistakes)
    return sections
