import shutil
import stat
import subprocess
import sys
import tempfile

import pytest
from typer.testing import CliRunner

from warmslot.cli import cache
from warmslot.errors import SetupError
from warmslot.llamacpp import runtime_folder as module
from warmslot.llamacpp.runtime_folder import RuntimeFolder, runtime_folder


@pytest.fixture
def shm(tmp_path, monkeypatch):
    (folder := tmp_path / "shm").mkdir()
    monkeypatch.setattr(module, "RAM_FOLDER", folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return folder


def test_what_a_killed_warmslot_left_is_removed_and_a_live_ones_is_not(shm):
    (killed := RuntimeFolder(shm)).make()
    (killed.path / "old.kv").touch()
    (first_releases := shm / "warmslot-abcd1234").mkdir()
    command = [sys.executable, "-c", "print(flush=True); input()", "--host", killed.path / "a.sock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as orphan, runtime_folder() as live:
        orphan.stdout.readline()
        shutil.rmtree(live.path)
        live.make()
        assert killed.path.exists()
        killed.unlock()
        with runtime_folder() as new:
            assert set(shm.iterdir()) == {live.path, new.path, first_releases}
        assert orphan.wait() == -9
        assert stat.S_IMODE(live.path.stat().st_mode) == 0o700


def test_clearing_the_cache_removes_the_snapshots_that_a_killed_warmslot_had_in_memory(shm, tmp_path):
    (killed := RuntimeFolder(shm)).make()
    (killed.path / "old.kv").touch()
    killed.unlock()
    (tmp_path / "w.yaml").write_text("{state_dir: state, models: {chat: {urls: ['http://127.0.0.1:1']}}}")
    result = CliRunner().invoke(cache.app, ["clear", "--config", str(tmp_path / "w.yaml")])
    assert result.exit_code == 0, result.output
    assert not killed.path.exists()


def test_a_link_in_its_place_is_not_followed(shm, tmp_path):
    with runtime_folder() as folder:
        folder.path.rmdir()
        folder.path.symlink_to(tmp_path)
        with pytest.raises(OSError, match="warmslot-run"):
            folder.make()


def test_full_shared_memory_is_passed_over(shm, tmp_path, monkeypatch):
    full, usage = {shm}, shutil.disk_usage(shm)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0) if path in full else usage)
    with runtime_folder() as folder:
        assert folder.path.parent == tmp_path
    full.add(tmp_path)
    with pytest.raises(SetupError, match="no room"), runtime_folder():
        pass
