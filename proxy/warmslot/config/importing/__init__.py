"""Other programs' configurations, turned into ours."""

import re
from typing import Any

_SWAP_KEYS = ("macros", "healthCheckTimeout", "startPort", "groups", "peers", "apiKeys", "globalTTL")


def is_presets(text: str) -> bool:
    """Whether it has a section of an INI file with a setting. YAML has `[...]` alone on a line only as a value."""
    has_section = re.search(r"^[ \t]*\[[^\]\n]+\][ \t]*(?:[;#].*)?\r?$", text, re.MULTILINE)
    has_setting = re.search(r"^[ \t]*[\w-]+[ \t]*=", text, re.MULTILINE)
    return bool(has_section and has_setting and not re.search(r"^models[ \t]*:", text, re.MULTILINE))


def is_llama_swap(data: Any) -> bool:
    if not isinstance(data, dict):
        return False
    models = data.get("models")
    entries = [entry for entry in models.values() if isinstance(entry, dict)] if isinstance(models, dict) else []
    if any("model" in entry or "urls" in entry for entry in entries):
        return False
    return any("cmd" in entry for entry in entries) or any(key in data for key in _SWAP_KEYS)
