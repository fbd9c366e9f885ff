"""The record of what has been fetched, which lets a reference resolve with no network."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from warmslot import paths
from warmslot.provision.files import staged
from warmslot.provision.reference import HubReference

# Raise this when receipts change shape, or when the converter's output changes in meaning.
FORMAT_VERSION = 1


class Role(StrEnum):
    MODEL = "model"
    PROJECTOR = "projector"


def root() -> Path:
    return paths.home() / "models" / f"v{FORMAT_VERSION}"


def folder(repo: str) -> Path:
    """Where a repository's receipts and conversions are. Downloads stay in the Hub's own cache."""
    return root() / repo


@dataclass(frozen=True)
class Receipt:
    """The files that play one role for one reference, written only once they are all complete."""

    reference: HubReference
    role: Role

    @property
    def path(self) -> Path:
        return folder(self.reference.repo) / f"{self.role}-{self.reference.quant or 'default'}.json"

    def write(self, files: list[Path]) -> None:
        with staged(self.path) as scratch:
            scratch.write_text(json.dumps({str(file): file.stat().st_size for file in files}))

    def read(self) -> list[Path] | None:
        """The files, first part first; None if they were never fetched or are no longer whole."""
        return _whole_files(self.path)


def vouches_for(conversion: Path) -> bool:
    """Whether a receipt shows this file to be whole. Two references can name one conversion."""
    return any(_whole_files(receipt) == [conversion] for receipt in conversion.parent.glob("*.json"))


def _whole_files(receipt: Path) -> list[Path] | None:
    try:
        sizes = {Path(name): size for name, size in json.loads(receipt.read_bytes()).items()}
        whole = all(file.stat().st_size == size for file, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return None
    return list(sizes) if whole else None
