"""The base of every settings model: a key that it doesn't know is a mistake."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the right ones."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "There is nothing to set here."


def mistake_at(key: str | tuple[str | int, ...], message: str) -> PydanticCustomError:
    """An error for a whole-model validator to raise, which the report places at one of its keys."""
    return PydanticCustomError(
        "mistake_at", "{message}", {"keys": key if isinstance(key, tuple) else (key,), "message": message}
    )


def from_folder(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"no home folder is known for {path}") from None


ConfigPath = Annotated[Path, AfterValidator(from_folder)]
"""A path that starts from the configuration file's folder."""


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise mistake_at(key, f"unknown key. {suggest(str(key), cls.model_fields)}")
        # A key with nothing after it, as is left when its lines are commented out, means the default.
        return {key: value for key, value in data.items() if value is not None}
