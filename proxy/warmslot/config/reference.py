"""The `hf:ORG/REPO[:QUANT]` way of naming a model."""

import re
from dataclasses import dataclass
from typing import Self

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


def check_reference(ref: str) -> None:
    """Raise ValueError if `ref` begins with `hf:` and is malformed. Anything else is a path."""
    if ref.startswith(PREFIX):
        HubReference.parse(ref)
