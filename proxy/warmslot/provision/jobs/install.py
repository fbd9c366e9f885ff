"""Install conda-forge's build of llama.cpp."""

import asyncio
import logging
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path

import rattler

from warmslot.errors import SetupError
from warmslot.provision.child import serve_job
from warmslot.provision.files import exclusive
from warmslot.provision.server import EXECUTABLE, FINISHED_MARK, TESTED_BUILD, is_installed

log = logging.getLogger(__spec__.name)

CHANNEL = "conda-forge"


def install(prefix: str) -> None:
    folder = Path(prefix)
    with exclusive(folder):
        if not is_installed(folder):
            asyncio.run(_install_best(folder))
            (folder / FINISHED_MARK).touch()


def _builds_for(host: Collection[str]) -> dict[str, str]:
    """The builds to try, best first, given the host's virtual packages: a label and a build pattern."""
    if "__osx" in host:
        return {"Apple": "*"}
    if "__cuda" in host:
        return {"CUDA": "cuda*", "CPU": "cpu*"}
    return {"CPU": "cpu*"}


async def _install_best(prefix: Path) -> None:
    host = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    for label, pattern in _builds_for({package.name.normalized for package in host}).items():
        log.info("Installing llama.cpp %s (%s build) from %s", TESTED_BUILD, label, CHANNEL)
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            spec = f"llama.cpp =={TESTED_BUILD} {pattern}"
            records = await rattler.solve([CHANNEL], [spec], virtual_packages=host)
            await rattler.install(records, prefix, execute_link_scripts=False)
            _try_out(prefix / EXECUTABLE)
        except Exception as error:  # rattler's errors share no base class.
            log.warning("The %s build could not be installed: %s", label, str(error).strip())
        else:
            return
    shutil.rmtree(prefix, ignore_errors=True)
    raise SetupError(
        f"Could not install llama-server from {CHANNEL}. Check the network, or bring your own: put it "
        "on PATH, set llama_server in the configuration, or run scripts/build_llamacpp.sh."
    )


def _try_out(binary: Path) -> None:
    trial = subprocess.run([binary, "--version"], capture_output=True, text=True, timeout=120)
    if trial.returncode != 0:
        raise SetupError(f"it does not run here (status {trial.returncode}). {trial.stderr[-500:]}")


if __name__ == "__main__":
    serve_job(install)
