"""Which llama-server binary to run."""

import os
import shutil
from pathlib import Path

from warmslot import paths
from warmslot.errors import SetupError
from warmslot.provision.child import run_job

TESTED_BUILD = "9222"
FORMAT_VERSION = 1
EXECUTABLE = Path("bin/llama-server")
# A conda environment can't be renamed into place, so this file is what says that it is complete.
FINISHED_MARK = "finished"


def find_llama_server(configured: Path | None) -> Path:
    """The configured binary, else the build script's, PATH's, or conda-forge's, installed if need be."""
    if configured is not None:
        return _checked(configured)
    if (built := paths.home() / EXECUTABLE).exists():
        return _checked(built)
    if on_path := shutil.which(EXECUTABLE.name):
        return Path(on_path).absolute()

    prefix = paths.home() / "servers" / f"v{FORMAT_VERSION}" / f"conda-forge-{TESTED_BUILD}"
    if not is_installed(prefix):
        run_job("install", prefix=str(prefix))
    return _checked(prefix / EXECUTABLE)


def is_installed(prefix: Path) -> bool:
    return (prefix / FINISHED_MARK).exists() and (prefix / EXECUTABLE).exists()


def _checked(binary: Path) -> Path:
    if not os.access(binary, os.F_OK):
        raise SetupError(f"There is no llama-server at {binary}.")
    if binary.is_dir():
        raise SetupError(f"{binary} is a folder. Name the llama-server program itself.")
    if not os.access(binary, os.X_OK):
        raise SetupError(f"{binary} is not executable. Mend that with chmod +x.")
    return binary
