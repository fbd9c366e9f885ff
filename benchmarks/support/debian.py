"""Debian testing's llama.cpp, unpacked into a folder with its own C library. The machine's packages are untouched."""

import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

SUITE = "forky"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
SERVER = ("llama.cpp-tools", "llama.cpp-tools-extra", "libggml0-backend-rpc")
VULKAN = ("llama.cpp-tools", "libggml0-backend-vulkan", "mesa-vulkan-drivers")


def mirror() -> str | None:
    """The Debian archive that this machine's apt uses, if it uses one."""
    if not (shutil.which("apt-get") and KEYRING.exists()):
        return None
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    addresses = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    return next((address for address in addresses if address.endswith("/debian/")), None)


def unpack_server(folder: Path) -> None:
    """Makes `bin/llama-server` and `bin/rpc-server`."""
    root = _unpack(folder, SERVER)
    _launcher(folder, "llama-server", root / "usr/bin/llama-server", ["cpu", "rpc"])
    _launcher(folder, "rpc-server", next(root.glob("usr/**/*rpc-server")), ["cpu", "rpc"])


def unpack_vulkan(folder: Path) -> None:
    """Makes a `bin/llama-server` whose GPU is Mesa's software device."""
    root = _unpack(folder, VULKAN)
    driver = next(root.glob("usr/share/vulkan/icd.d/lvp*"))
    # ggml passes over a software device unless it is named.
    variables = [f"VK_DRIVER_FILES={driver}", "GGML_VK_VISIBLE_DEVICES=0"]
    _launcher(folder, "llama-server", root / "usr/bin/llama-server", ["cpu", "vulkan"], variables)


def _unpack(folder: Path, packages: Sequence[str]) -> Path:
    apt, root = folder / "apt", folder / "root"
    for partial in ("lists/partial", "archives/partial"):
        (apt / partial).mkdir(parents=True)
    (apt / "status").touch()  # With nothing installed, apt fetches every dependency, the C library included.
    (apt / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror()} {SUITE} main\n")
    settings = {
        "Dir::Etc::SourceList": apt / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": apt / "lists",
        "Dir::State::status": apt / "status",
        "Dir::Cache": apt,
        "APT::Sandbox::User": "root",
    }
    apt_get = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt_get, "update"], check=True)
    subprocess.run([*apt_get, "install", "--yes", "--download-only", "--no-install-recommends", *packages], check=True)
    for package in apt.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    shutil.rmtree(apt)
    return root


def _launcher(folder: Path, name: str, program: Path, backends: Sequence[str], variables: Sequence[str] = ()) -> None:
    """The program runs under its own dynamic loader, and ggml takes the loader's folder for that of its backends."""
    libraries, own = folder / "root/usr/lib" / f"{platform.machine()}-linux-gnu", folder / "loaders" / name
    own.mkdir(parents=True)
    loader = shutil.copy(next(libraries.glob("ld-linux*.so.?")), own / name)
    for library in (path for backend in backends for path in libraries.glob(f"ggml/*/libggml-{backend}*.so")):
        (own / library.name).symlink_to(library)
    command = ["env", *variables, loader, "--library-path", f"{libraries}:{libraries / 'llama'}", program]
    (script := folder / "bin" / name).parent.mkdir(exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o700)
