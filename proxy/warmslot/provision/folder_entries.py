"""The entries under `models` that `models_dir` stands for."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from warmslot.config.schema import PLACE_KEYS
from warmslot.config.values import flattened
from warmslot.platform.machine import MODELS_SHARE, Memory
from warmslot.provision.folder_names import FolderNames
from warmslot.provision.folders import Found


def add_entries(data: dict[str, Any], names: FolderNames, folder: Path) -> dict[str, str]:
    """An entry that says nothing of where it runs takes the file that has its name. Returns the unlisted names."""
    models = data["models"]
    has_default = bool(models or data.get("default_model"))
    known = names.found
    served: dict[Path, str] = {}
    for name, entry in models.items():
        entry = entry or {}
        if not isinstance(entry, dict):
            continue
        if name in known and not any(map(entry.get, PLACE_KEYS)):
            models[name] = _entry(known[name], data.get("folder_defaults"), entry)
        if model := (models[name] or {}).get("model"):
            with contextlib.suppress(RuntimeError):  # Validation reports a home folder that is not known.
                served.setdefault((folder / Path(str(model)).expanduser()).absolute(), name)
    aliases = (flattened(entry.get("aliases") or []) for entry in models.values() if isinstance(entry, dict))
    taken = {*models, *(str(alias) for listed in aliases for alias in listed)}
    for name, found in sorted(names.listed.items(), key=lambda item: item[0].lower()):
        if found.model not in served:
            name = next(one for one in (name, *found.names) if one not in taken)
            is_default = name == data.get("default_model")
            models[name] = {"preload": is_default} | _entry(found, data.get("folder_defaults"), {})
            served[found.model] = name
    if names.listed and not has_default:
        data["default_model"] = next(iter(names.listed))
    # With no limit, a client that tries each model of a folder in turn would fill the machine.
    if not (data.get("memory_budget") or data.get("max_loaded_models")):
        data["memory_budget"] = int(Memory.inspect().limit * MODELS_SHARE)
    return {name: served[found.model] for name, found in known.items() if found.model in served}


def _entry(found: Found, defaults: dict[str, Any] | None, own: dict[str, Any]) -> dict[str, Any]:
    entry = {"mmproj": found.mmproj and str(found.mmproj)} | copy.deepcopy(defaults or {}) | own
    return entry | {"model": str(found.model)}
