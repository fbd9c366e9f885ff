"""Bring .venv up to date with a lock file. Usage: environment.py run|dev

This runs before anything is installed, so it uses the standard library alone.
"""

import fcntl
import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
LOCATION = VENV / "made-for"
STAMP = VENV / "installed-from"


def main(group: str) -> None:
    # Two terminals may start at once. Any file that stays put will do as their lock.
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_usable():
            venv.create(VENV, clear=True, symlinks=True)
        # The dev group holds all that the run group does.
        if not STAMP.exists() or STAMP.read_text() not in (fingerprint(group), fingerprint("dev")):
            install(group)


def is_usable() -> bool:
    """An environment breaks when its checkout moves, or its Python is removed."""
    moved = LOCATION.exists() and LOCATION.read_bytes() != bytes(ROOT)
    return not moved and succeeds(PYTHON, "-c", "import sys; sys.exit(sys.version_info < (3, 11))")


def fingerprint(group: str) -> str:
    inputs = (lock_file(group), ROOT / "pyproject.toml")
    return hashlib.sha256(b"".join(file.read_bytes() for file in inputs)).hexdigest()


def lock_file(group: str) -> Path:
    return ROOT / "requirements" / f"{group}.txt"


def install(group: str) -> None:
    print(f"Installing the packages of requirements/{group}.txt into {VENV}", file=sys.stderr)
    STAMP.unlink(missing_ok=True)
    LOCATION.write_bytes(bytes(ROOT))
    command = [*find_pip(), "install", "--disable-pip-version-check", "--no-deps"]
    if group == "dev":  # Compiling every module takes longer than the rest of the install, and few are ever imported.
        command.append("--no-compile")
    for what in (
        ["--require-hashes", "--requirement", str(lock_file(group))],
        ["--quiet", "--no-build-isolation", "--editable", str(ROOT)],
    ):
        if subprocess.run([*command, *what], stdout=sys.stderr, cwd=VENV).returncode != 0:
            sys.exit("The packages could not be installed: pip says why above. Run this again to retry.")
    STAMP.write_text(fingerprint(group))


def find_pip() -> list[str]:
    if succeeds(PYTHON, "-m", "pip", "--version") or succeeds(PYTHON, "-m", "ensurepip"):
        return [str(PYTHON), "-m", "pip"]
    # Debian and Ubuntu ship ensurepip apart from Python.
    outside = [sys.executable, "-m", "pip", "--python", str(PYTHON)]
    if succeeds(*outside, "--version"):
        return outside
    sys.exit(f"{sys.executable} has neither ensurepip nor pip. On Debian or Ubuntu: apt install python3-venv")


def succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True, cwd=VENV).returncode == 0
    except OSError:
        return False


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except OSError as error:
        sys.exit(f"Cannot set up {VENV}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
