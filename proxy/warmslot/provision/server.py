"""Which llama-server binary to run."""

import logging
import os
import shutil
import subprocess
import time
from functools import cache
from pathlib import Path

from warmslot import paths
from warmslot.errors import SetupError
from warmslot.llamacpp import builds
from warmslot.llamacpp.builds import CONDA_BUILD, TESTED_BUILD, TESTED_TAG
from warmslot.provision.child import run_job
from warmslot.provision.installs import PROGRAM, CondaPrefix, FailedInstall, Selection, releases_may_run

log = logging.getLogger(__name__)

# llama.cpp sets up its GPUs before it prints its help, which takes seconds.
_HELP_SECONDS = 30
_STARTED = time.time()


def find_llama_server(configured: Path | None) -> Path:
    """The configured binary, else the best that is here, else a new install.

    A program named `llama` is llama.cpp's all-in-one, which serves when its first argument is `serve`.
    """
    if configured is not None:
        return _checked(configured)
    found = _search()
    if not found:
        run_job("install", tag=None, backend=None)
        found = _search()
    elif found == CondaPrefix().binary:
        _try_tested_build()
        found = _search()
    return _installed(found)


def _try_tested_build() -> None:
    """Only a later start tries again, so that the build does not change from one model's load to the next."""
    failed = FailedInstall.read()
    if not failed and CondaPrefix().is_fallback and releases_may_run():
        failed = FailedInstall("a cause that an earlier release did not record", failures=0, retry_at=0)
    if not failed or failed.retry_at >= _STARTED:
        return
    log.info("Trying again to install llama.cpp %s. The last try ended with: %s", TESTED_TAG, failed.cause)
    try:
        run_job("install", tag=None, backend=None, is_retry=True)
    except SetupError as error:
        log.warning("%s", error)


def present_llama_server(configured: Path | None) -> Path | None:
    """The same, but nothing is installed."""
    return _checked(found) if (found := configured or _search()) else None


def install_llama_server(build: str | None = None, backend: str = "auto") -> Path:
    """Install one of upstream's releases, to be used from now on. If that fails, nothing changes."""
    run_job(
        "install", tag=builds.parse_tag(TESTED_TAG if build is None else build), backend=builds.parse_backend(backend)
    )
    selection = Selection.read()
    return _installed(selection.binary if selection else None)


def built_llama_server() -> Path | None:
    """What the build script made. Only a configured binary comes before it."""
    binary = paths.home() / "bin" / PROGRAM
    return binary if binary.exists() else None


def _search() -> Path | None:
    if built := built_llama_server():
        return built
    selection = Selection.read()
    if selection and selection.explicit:
        return selection.binary
    return _on_path() or (selection.binary if selection else _from_conda())


def _on_path() -> Path | None:
    if server := shutil.which(PROGRAM):
        return Path(server).absolute()
    # Other tools are called `llama` too, and one may come first.
    programs = (
        Path(found).absolute() for folder in os.get_exec_path() if (found := shutil.which("llama", path=folder))
    )
    return next((program for program in programs if _serves(program, program.stat().st_mtime_ns)), None)


@cache
def _serves(program: Path, _modified: int) -> bool:
    try:
        answer = subprocess.run(
            [program, "serve", "--help"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_HELP_SECONDS,
            start_new_session=True,  # An interactive program must not get the terminal.
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return all(flag in answer.stdout + answer.stderr for flag in (b"--ctx-size", b"--slot-save-path"))


def _from_conda() -> Path | None:
    prefix = CondaPrefix()
    if not prefix.is_installed:
        return None
    if not prefix.was_told:
        command = builds.upgrade_command()
        log.info(
            "This llama.cpp is build %s. For %s, which is newer and faster: %s", CONDA_BUILD, TESTED_BUILD, command
        )
        prefix.mark_told()
    return prefix.binary


def _installed(binary: Path | None) -> Path:
    if not binary:
        raise SetupError("llama-server was removed while it was being installed.")
    return _checked(binary)


def _checked(binary: Path) -> Path:
    if not os.access(binary, os.F_OK):
        raise SetupError(f"There is no llama-server at {binary}.")
    if binary.is_dir():
        raise SetupError(f"{binary} is a folder. Name the llama-server program itself.")
    if not os.access(binary, os.X_OK):
        raise SetupError(f"{binary} is not executable. Mend that with chmod +x.")
    return binary
