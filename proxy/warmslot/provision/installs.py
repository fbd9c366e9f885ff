"""Where installed builds of llama.cpp are kept, and the record of which is in use."""

import os
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from warmslot import paths
from warmslot.checksums import verified
from warmslot.llamacpp import builds
from warmslot.llamacpp.builds import CONDA_BUILD, TESTED_TAG
from warmslot.provision.files import write_record

# Raise this when the folders or the record change shape. Version 1 holds conda-forge's build alone.
FORMAT_VERSION = 2
PROGRAM = "llama-server"
MIRROR_VARIABLE = "WARMSLOT_RELEASES_URL"
_HOUR = 3600
# A cause that lasts, such as a firewall, must not slow every start.
_RETRY_SECONDS = (0, _HOUR, 24 * _HOUR, 7 * 24 * _HOUR, 30 * 24 * _HOUR)


def root() -> Path:
    """Holds a folder for each of upstream's builds. A folder gets its name only once it is complete."""
    return paths.home() / "servers" / f"v{FORMAT_VERSION}"


def releases_may_run() -> bool:
    """A mirror may hold builds for older systems."""
    return bool(os.environ.get(MIRROR_VARIABLE)) or not builds.unmet_requirement()


@dataclass(frozen=True)
class Selection:
    """The upstream build that is in use."""

    folder: str
    explicit: bool
    """Whether `warmslot server install` chose it, and not a first run."""
    previous: str | None = None

    @property
    def binary(self) -> Path:
        return root() / self.folder / PROGRAM

    @classmethod
    def read(cls) -> Self | None:
        """None if there is none, or its program has gone."""
        try:
            selection = cls(**verified((root() / "selection.json").read_bytes()))
            return selection if selection.binary.exists() else None
        except (OSError, ValueError, TypeError):
            return None

    def write(self) -> None:
        write_record(root() / "selection.json", asdict(self))


@dataclass(frozen=True)
class FailedInstall:
    """Why the fallback is in use, and when the tested build is next worth a try."""

    cause: str
    failures: int
    retry_at: float

    @classmethod
    def read(cls) -> Self | None:
        try:
            return cls(**verified((root() / "failure.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    @classmethod
    def record(cls, cause: str) -> None:
        earlier = cls.read()
        failures = earlier.failures if earlier else 0
        pause = _RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)]
        write_record(root() / "failure.json", asdict(cls(cause, failures + 1, time.time() + pause)))


class CondaPrefix:
    def __init__(self) -> None:
        self.path = paths.home() / "servers" / "v1" / f"conda-forge-{CONDA_BUILD}"
        self.binary = self.path / "bin" / PROGRAM
        # A conda environment can't be renamed into place, so this file is what says that it is complete.
        self.finished_mark = self.path / "finished"
        self._told_mark = root() / f"told-of-{TESTED_TAG}"

    @property
    def is_installed(self) -> bool:
        return self.finished_mark.exists() and self.binary.exists()

    @property
    def was_told(self) -> bool:
        """Whether the user has heard of the tested build."""
        return os.access(self._told_mark, os.F_OK)

    @property
    def is_fallback(self) -> bool:
        """Whether it took the tested build's place. One that was installed as the first choice is told later."""
        return self.was_told and self._told_mark.stat().st_mtime <= self.finished_mark.stat().st_mtime

    def mark_told(self) -> None:
        with suppress(OSError):  # A read-only home must still serve.
            root().mkdir(exist_ok=True, parents=True)
            self._told_mark.touch()
