"""run.sh and the environment that it makes, in a stand-in checkout that needs no network."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import zipfile

def build_editable(folder, *_, **__):
    info = "warmslot-1.dist-info"
    with zipfile.ZipFile(f"{folder}/warmslot-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("echo.py", "import os, sys\\ndef main(): print(os.getcwd(), sys.argv[1:])")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\\nwarmslot = echo:main")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: warmslot\\nVersion: 1")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return "warmslot-1-py3-none-any.whl"
"""


@pytest.fixture
def checkout(machine):
    root = machine.folder / "my checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / "backend.py").write_text(BACKEND)
    (root / "requirements").mkdir()
    for group in ("run", "dev"):
        (root / "requirements" / f"{group}.txt").write_text(f"# {group}\n")
    machine.env["PIP_NO_INDEX"] = "1"
    machine.fake("python3", '[ "$1" = --version ] && echo Python 3.9.6')
    return root


def test_it_installs_once_and_serves_from_the_callers_folder(machine, checkout):
    (machine.bin / "python3.12").symlink_to(Path(sys.executable).resolve())
    command = ["my checkout/scripts/run.sh", "--model", "a b;*.gguf"]
    served = f"{machine.folder} ['serve', '--model', 'a b;*.gguf']\n"

    first, second = machine.run(*command), machine.run(*command)
    assert first.stdout == second.stdout == served, first.stderr
    assert "Installing" in first.stderr
    assert second.stderr == ""

    (checkout / "requirements/run.txt").write_text("unpinned\n")
    for failed in (machine.run(*command), machine.run(*command)):
        assert (failed.returncode, failed.stdout) == (1, "")
        assert "could not be installed" in failed.stderr


def test_an_old_python_is_named(machine, checkout):
    result = machine.run(checkout / "scripts/run.sh")
    assert result.returncode == 1
    assert "needs Python 3.11 or newer, and PATH has Python 3.9.6" in result.stderr


@pytest.mark.parametrize(("lock", "groups"), [("run", ["build"]), ("dev", ["build", "dev"])])
def test_the_lock_files_cover_pyproject(lock, groups):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + [
        entry for group in groups for entry in project["dependency-groups"][group]
    ]
    text = (ROOT / "requirements" / f"{lock}.txt").read_text()
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))
    for requirement in map(Requirement, wanted):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin, f"{requirement} is not locked: run scripts/lock.sh"
        assert pin in requirement.specifier, f"{requirement} is locked at {pin}: run scripts/lock.sh"
    assert "://" not in text
