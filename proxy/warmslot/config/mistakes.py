"""Mistakes in a configuration, and finding those that hide behind others."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmslot.config.schema import REMOTE_KEYS, REQUIRED
from warmslot.errors import SetupError

KeyPath: TypeAlias = tuple[str | int, ...]

ANY_MODEL = "hf:any/model"
"""Stands in for a `model`, so that the keys beside it can be checked."""


@dataclass(frozen=True)
class Mistake:
    at: KeyPath
    message: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.at).removeprefix(".")
        return ": ".join(filter(None, [self.file and f"{self.file}:{self.line}", name, self.message]))

    def follows_from(self, earlier: "Mistake", data: Any) -> bool:
        """Whether it may be there only because `earlier` was removed from `data`."""
        is_missing = self.message.startswith(REQUIRED) and earlier.at[: len(self.at) - 1] == self.at[:-1]
        return is_missing or earlier.at[: len(self.at)] == self.at or self._orders_plugin_of(earlier, data)

    def _orders_plugin_of(self, earlier: "Mistake", data: Any) -> bool:
        match self.at:
            case ("plugin_order", int(index)):
                return data["plugin_order"][index] in earlier.at
        return False


class ConfigError(SetupError):
    def __init__(self, mistakes: Iterable[Mistake]) -> None:
        self.mistakes = sorted(dict.fromkeys(mistakes), key=lambda mistake: mistake.line)
        super().__init__("\n".join(map(str, self.mistakes)))


def remove(data: Any, mistakes: Iterable[Mistake]) -> bool:
    """Take out the keys that are wrong, since validation stops short at some. False if there is none to take."""
    if not isinstance(data, dict):
        return False
    before = repr(data)
    models = data.get("models", {})
    for mistake, (holder, key) in [(mistake, _deepest(data, mistake.at)) for mistake in mistakes]:
        if mistake.at == ("models",):
            data["models"] = {"any": {"model": ANY_MODEL}}
        elif holder is data and key == "models":
            continue  # It is in a model that `models_dir` found.
        elif holder is models and key is not None:
            entry = holder[key] if isinstance(holder[key], dict) else {}
            local = {name: value for name, value in entry.items() if name not in REMOTE_KEYS}
            holder[key] = local | {"model": ANY_MODEL}
        elif key is not None:
            holder.pop(key, None)
    return repr(data) != before


def _deepest(data: Any, at: KeyPath) -> tuple[Any, str | int | None]:
    """The last mapping on the way to `at`, and its key."""
    holder = None
    found = None
    for key in at:
        if not (isinstance(data, dict) and key in data):
            break
        holder = data
        found = key
        data = data[key]
    return holder, found
