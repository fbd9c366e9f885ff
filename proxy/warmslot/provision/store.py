"""The record of what has been fetched, which lets a reference resolve with no network."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from warmslot import paths
from warmslot.checksums import verified
from warmslot.config.reference import HubReference
from warmslot.provision.files import write_record
from warmslot.provision.gguf_files import Role, may_be_draft_head

# Raise this when older receipts can no longer be read, or when the converter's output changes in meaning.
FORMAT_VERSION = 1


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
        write_record(self.path, {str(file): file.stat().st_size for file in files})
        if self._is_doubtful(files):
            self._confirmation.touch()

    def read(self) -> list[Path] | None:
        """The files, first part first; None if they were never fetched or are no longer whole."""
        files = _whole_files(self.path)
        return None if files and self._is_doubtful(files) and not self._confirmation.exists() else files

    @property
    def files(self) -> list[Path]:
        """Whole or not."""
        with suppress(OSError, ValueError, TypeError):
            return list(_sizes_in(self.path))
        return []

    def remove(self) -> None:
        self.path.unlink()
        self._confirmation.unlink(missing_ok=True)

    @property
    def _confirmation(self) -> Path:
        """Version 0.1.0 could take a draft head for the model. This file shows that a later one made the choice."""
        return self.path.with_suffix(".confirmed")

    def _is_doubtful(self, files: list[Path]) -> bool:
        unnamed = (file.name for file in files[:1] if file.name.upper() != self.reference.quant)
        return self.role is Role.MODEL and any(map(may_be_draft_head, unnamed))


def vouches_for(conversion: Path) -> bool:
    """Whether a receipt shows this file to be whole. Two references can name one conversion."""
    return any(_whole_files(receipt) == [conversion] for receipt in conversion.parent.glob("*.json"))


def _sizes_in(receipt: Path) -> dict[Path, int]:
    """Version 0.1.0 wrote no checksum. Damage to its receipts names a file that is not there, or a wrong size."""
    data = receipt.read_bytes()
    fields = orjson.loads(data)
    return {Path(name): size for name, size in dict(verified(data) if "value" in fields else fields).items()}


def _whole_files(receipt: Path) -> list[Path] | None:
    try:
        sizes = _sizes_in(receipt)
        whole = all(file.stat().st_size == size for file, size in sizes.items())
    except (OSError, ValueError, AttributeError, TypeError):
        return None
    return list(sizes) if whole else None
