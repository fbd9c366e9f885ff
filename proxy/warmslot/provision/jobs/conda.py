"""Install conda-forge's build of llama.cpp, which is older than upstream's and runs on more systems."""

import asyncio
import logging
import shutil
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError

from warmslot.errors import SetupError
from warmslot.llamacpp.builds import CONDA_BUILD
from warmslot.provision.files import exclusive
from warmslot.provision.installs import CondaPrefix
from warmslot.provision.jobs.trial import fault_of
from warmslot.provision.retries import TransientError, retrying

log = logging.getLogger(__name__)

CHANNEL = "conda-forge"


def install_cuda() -> bool:
    return _has("__cuda") and _install("CUDA", "cuda*", needs_gpu=True)


def install_cpu() -> bool:
    """On Apple silicon, this build has Metal too."""
    return _install("Apple", "*") if _has("__osx") else _install("CPU", "cpu*")


def _install(label: str, pattern: str, *, needs_gpu: bool = False) -> bool:
    prefix = CondaPrefix()
    with exclusive(prefix.path):
        if prefix.is_installed:
            return not (needs_gpu and fault_of(prefix.binary, needs_gpu=True))
        log.info("Installing llama.cpp %s (%s build) from %s", CONDA_BUILD, label, CHANNEL)
        shutil.rmtree(prefix.path, ignore_errors=True)
        try:
            spec = f"llama.cpp =={CONDA_BUILD} {pattern}"
            retrying(lambda: asyncio.run(_link(spec, prefix.path)))
            if fault := fault_of(prefix.binary, needs_gpu=needs_gpu):
                raise SetupError(fault)
        except Exception as error:  # rattler's errors share no base class.
            log.warning("The %s build could not be installed: %s", label, str(error).strip())
            shutil.rmtree(prefix.path, ignore_errors=True)
            return False
        prefix.mark_told()  # The log has just said why the tested build was passed over.
        prefix.finished_mark.touch()
        return True


async def _link(spec: str, prefix: Path) -> None:
    """rattler keeps each package that it has fetched, so another try fetches only the others."""
    try:
        records = await rattler.solve([CHANNEL], [spec], virtual_packages=_virtual_packages())
        await rattler.install(records, prefix, execute_link_scripts=False)
    except (GatewayError, InstallerError) as error:
        raise TransientError(f"{CHANNEL}: {str(error).strip().splitlines()[-1]}.") from None


def _has(name: str) -> bool:
    return any(package.name.normalized == name for package in _virtual_packages())


def _virtual_packages() -> list[rattler.GenericVirtualPackage]:
    return [package.into_generic() for package in rattler.VirtualPackage.detect()]
