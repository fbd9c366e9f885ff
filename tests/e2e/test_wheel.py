"""The installed commands work away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Endpoint, free_port
from benchmarks.support.talk import user

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_wheel_serves_a_model(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if not name.startswith("warmslot")]

    # The libraries are borrowed by path, which leaves out the hook that makes the checkout importable.
    home = tmp_path / "env"
    venv.create(home)
    python = home / "bin" / "python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", "--no-index", wheel]
    subprocess.run(install, check=True)
    (site,) = home.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output([python, "-I", "-c", "import warmslot_plugins as p; print(p.__file__)"], text=True)
    assert where.startswith(str(site))

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "llama-server").symlink_to(models.llama_server())
    env = {"WARMSLOT_HOME": str(tmp_path / "home"), "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "PYTHONPATH": ""}
    port, model = free_port(), models.one_layer_model()
    commands = {
        "one-layer": [home / "bin" / "warmslot", "serve", "--model", model, "--listen", f"127.0.0.1:{port}"],
        "chat": [home / "bin" / "warmslot-server", "-m", model, "-a", "chat", "-t", "1", "--port", str(port)],
    }
    for name, command in commands.items():
        with Endpoint(command, port, tmp_path / "log", env) as warmslot:
            assert warmslot.chat([user("Hello")])["model"] == name
