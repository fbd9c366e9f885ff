"""The `hf:ORG/REPO[:QUANT]` way of naming a model."""

import re
from dataclasses import dataclass
from typing import Self

from warmslot.errors import SetupError

PREFIX = "hf:"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REFERENCE = re.compile(rf"{PREFIX}(?P<repo>{_NAME}/{_NAME})(?::(?P<quant>{_NAME}))?", re.ASCII)


@dataclass(frozen=True)
class HubReference:
    repo: str
    quant: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _REFERENCE.fullmatch(text)
        if not match or ".." in text or "--" in match["repo"]:
            raise ValueError(
                f"{text!r} is not a Hub reference: write hf:ORG/REPO or hf:ORG/REPO:QUANT, "
                "as in hf:Qwen/Qwen3-4B-GGUF:Q4_K_M"
            )
        return cls(match["repo"], match["quant"] and match["quant"].upper())

    def __str__(self) -> str:
        return f"{PREFIX}{self.repo}:{self.quant}" if self.quant else f"{PREFIX}{self.repo}"


def is_on_hub(model: str) -> bool:
    """Anything else is a path."""
    return model.startswith(PREFIX)


def is_model_file(word: str) -> bool:
    """Whether a word that may be a model's name is surely a reference or a path instead."""
    return is_on_hub(word) or word.lower().endswith(".gguf")


def parse_reference(text: str) -> HubReference:
    """Raises `SetupError`."""
    try:
        return HubReference.parse(text)
    except ValueError as error:
        raise SetupError(str(error)) from None
