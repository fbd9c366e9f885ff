"""Telling draft heads by name: small GGUF files for speculative decoding, published beside their models."""

from pathlib import PurePosixPath

_MARKS = ("mtp-", "eagle3-", "dflash-", "dspark-")


def is_head(name: str) -> bool:
    return PurePosixPath(name).name.lower().startswith(_MARKS)


def may_be_head(name: str) -> bool:
    """Inside a name the case matters, as it does to llama.cpp: `-MTP-` marks a whole model that includes its head."""
    return is_head(name) or any(mark in PurePosixPath(name).name for mark in _MARKS)
