"""Other programs that tests run. Each is installed once, under Warmslot's home."""

import asyncio
import shutil
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import rattler

from warmslot import paths
from warmslot.provision.files import exclusive

FOLDER = paths.home() / "test-programs"


@cache
def prepared(name: str, prepare: Callable[..., object], *arguments: str) -> Path:
    """The `bin` folder that `prepare` makes."""
    prefix = FOLDER / name
    with exclusive(prefix):
        if not (prefix / "finished").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            prepare(prefix, *arguments)
            (prefix / "finished").touch()
    return prefix / "bin"


def installed(name: str, *specs: str) -> Path:
    """The `bin` folder of an environment with these packages of conda-forge."""
    return prepared(name, install, *specs)


def llama_server(build: int) -> Path:
    return installed(f"llama.cpp-{build}", f"llama.cpp =={build} cpu*") / "llama-server"


def install(prefix: Path, *specs: str) -> None:
    asyncio.run(_install(prefix, specs))


async def _install(prefix: Path, specs: Sequence[str]) -> None:
    host = [package.into_generic() for package in rattler.VirtualPackage.detect()]
    records = await rattler.solve(["conda-forge"], list(specs), virtual_packages=host)
    await rattler.install(records, prefix, execute_link_scripts=False, show_progress=False)
