"""Install one of upstream's own builds. The caller holds the lock on `installs.root()`."""

import logging
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from warmslot.errors import SetupError
from warmslot.llamacpp.builds import Backend
from warmslot.provision import installs
from warmslot.provision.installs import PROGRAM, Selection
from warmslot.provision.jobs.host import Host
from warmslot.provision.jobs.releases import Asset, Release
from warmslot.provision.jobs.trial import fault_of, names_a_package
from warmslot.provision.retries import TransientError
from warmslot.provision.transfer import check_space

log = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 16 * 1024**3


def install(release: Release, host: Host, backends: Iterable[Backend], *, explicit: bool) -> str | None:
    """Select the first build that passes its trial. If none does, give the fault of the last.

    A failed download raises: a passing fault of the network is no reason to settle for a slower backend.
    """
    cause = "This machine has no GPU."
    for backend in backends:
        names = host.archives(release.assets, backend)
        if not names:
            cause = f"llama.cpp {release.tag} has no {backend} build for {host}."
            log.warning("%s", cause)
        for asset in map(release.assets.__getitem__, names):
            folder = installs.root() / f"{release.tag}-{backend}-{asset.sha256[:8]}"
            if fault := _provide(folder, release, asset, needs_gpu=backend is not Backend.CPU):
                cause = f"{asset.name} is of no use here: {fault}"
                log.warning("%s", cause)
            else:
                _select(folder, explicit=explicit)
                log.info("Using llama.cpp %s (%s build)", release.tag, backend)
                return None
    return cause


@contextmanager
def resumable() -> Iterator[None]:
    """Archives are kept only while an install is stopped, or has failed for a passing cause."""
    try:
        yield
    except TransientError:
        raise
    except SetupError:
        shutil.rmtree(_archives(), ignore_errors=True)
        raise
    shutil.rmtree(_archives(), ignore_errors=True)


def _archives() -> Path:
    return installs.root() / "archives"


def _provide(folder: Path, release: Release, asset: Asset, *, needs_gpu: bool) -> str | None:
    """Make `folder` hold a build that passes its trial, or leave it as it was and give the fault."""
    if folder.exists() and not fault_of(folder / PROGRAM, needs_gpu=needs_gpu):
        return None
    # A fixed name, so that the next attempt removes what a killed one left.
    scratch = installs.root() / "partial"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        build = scratch / "build"
        build.mkdir(parents=True)
        _add(release, asset, build)
        fault = fault_of(build / PROGRAM, needs_gpu=needs_gpu)
        # CUDA's libraries are three times the size of the build, and a machine with the toolkit has them.
        if fault and not names_a_package(fault) and (runtime := release.assets.get(f"cudart-{asset.name}")):
            _add(release, runtime, build)
            fault = fault_of(build / PROGRAM, needs_gpu=needs_gpu)
        if not fault:
            _flush(build)
            if folder.exists():
                folder.rename(scratch / "damaged")
            build.rename(folder)
        return fault
    except OSError as error:
        raise SetupError(f"Could not install in {installs.root()}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _add(release: Release, asset: Asset, build: Path) -> None:
    """Put an archive's files in `build`, less the one folder that it wraps them in."""
    log.info("Downloading %s (%.0f MB)", asset.name, asset.size / 1e6)
    unpacked = Path(tempfile.mkdtemp(dir=build.parent))
    _unpack(release.download(asset, _archives()), unpacked, asset.name)
    entries = list(unpacked.iterdir())
    if len(entries) == 1 and entries[0].is_dir():
        entries = list(entries[0].iterdir())
    for entry in entries:
        entry.replace(build / entry.name)


def _unpack(file: Path, folder: Path, name: str) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise SetupError(f"Unpacking {name} safely needs Python 3.11.4 or later.")
    try:
        with tarfile.open(file, mode="r:gz") as archive:
            size = sum(member.size for member in archive)
            if size > MAX_UNPACKED_BYTES:
                raise SetupError(f"{name} unpacks to {size:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}.")
            check_space(folder, size, name)
            archive.extractall(folder, filter="data")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise SetupError(f"Could not unpack {name}: {error}") from None


def _flush(folder: Path) -> None:
    """Else a power cut could leave the folder its final name, and empty files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def _select(folder: Path, *, explicit: bool) -> None:
    """Keep the build before it, to go back to, and any that is running, as a crashed server is started again."""
    previous = None
    if former := Selection.read():
        previous = former.previous if former.folder == folder.name else former.folder
    Selection(folder.name, explicit, previous).write()
    running = {Path(exe).parent for process in psutil.process_iter(["exe"]) if (exe := process.info["exe"])}
    for old in installs.root().iterdir():
        if old.is_dir() and old.name not in (folder.name, previous) and old.resolve() not in running:
            shutil.rmtree(old, ignore_errors=True)
