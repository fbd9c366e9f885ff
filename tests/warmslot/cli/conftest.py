import pytest

from benchmarks.support import models
from tests.support.gguf_stubs import write_tree


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The working folder, with two models, and the current llama-server on the PATH."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama-server").symlink_to(models.current_server())
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:/usr/bin:/bin")
    monkeypatch.setenv("WARMSLOT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return write_tree(tmp_path, ["models/chat.gguf", "models/my coder.gguf"])
