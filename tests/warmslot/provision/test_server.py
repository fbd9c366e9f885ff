from pathlib import Path
from types import SimpleNamespace

import pytest
import rattler

from warmslot.errors import SetupError
from warmslot.provision import find_llama_server
from warmslot.provision.jobs.install import install
from warmslot.provision.server import is_installed


def program(path, script="exit 0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_the_search_goes_configured_built_path_installed(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    prefix = home / "servers/v1/conda-forge-9222"
    installed = program(prefix / "bin/llama-server")
    (prefix / "finished").touch()
    assert find_llama_server(None) == installed
    on_path = program(tmp_path / "path/llama-server")
    assert find_llama_server(None) == on_path
    built = program(home / "bin/llama-server")
    assert find_llama_server(None) == built
    assert find_llama_server(on_path) == on_path


def test_a_configured_binary_that_cannot_run_is_not_passed_over(home, tmp_path):
    program(home / "bin/llama-server")
    (tmp_path / "plain").touch()
    for name, problem in {
        "absent": "no llama-server at",
        ".": "is a folder",
        "plain": "not executable",
    }.items():
        with pytest.raises(SetupError, match=problem):
            find_llama_server(tmp_path / name)


@pytest.fixture
def install_on(tmp_path, monkeypatch):
    """Install on a pretend host, from a pretend channel that maps build patterns to programs."""

    def run(host, channel):
        async def solve(_channels, specs, virtual_packages):
            return channel[specs[0].split()[-1]]

        async def link(script, prefix, **_):
            program(Path(prefix, "bin/llama-server"), script)

        version = rattler.Version("1")
        package = rattler.GenericVirtualPackage(rattler.PackageName(host), version, rattler.BuildString("0"))
        monkeypatch.setattr(rattler.VirtualPackage, "detect", lambda: [SimpleNamespace(into_generic=lambda: package)])
        monkeypatch.setattr(rattler, "solve", solve)
        monkeypatch.setattr(rattler, "install", link)
        install(str(tmp_path / "prefix"))
        assert is_installed(tmp_path / "prefix")
        return (tmp_path / "prefix/bin/llama-server").read_text().splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("host", "channel", "expected"),
    [
        ("__linux", {"cuda*": "echo cuda", "cpu*": "echo cpu"}, "echo cpu"),
        ("__cuda", {"cuda*": "echo cuda", "cpu*": "echo cpu"}, "echo cuda"),
        ("__cuda", {"cpu*": "echo cpu"}, "echo cpu"),
        ("__cuda", {"cuda*": "exit 127", "cpu*": "echo cpu"}, "echo cpu"),
        ("__osx", {"*": "echo apple"}, "echo apple"),
    ],
)
def test_the_best_build_that_runs_is_installed(install_on, host, channel, expected):
    assert install_on(host, channel) == expected


def test_what_an_interrupted_install_left_is_replaced(install_on, tmp_path):
    program(tmp_path / "prefix/bin/llama-server", "echo half")
    assert not is_installed(tmp_path / "prefix")
    assert install_on("__linux", {"cpu*": "echo whole"}) == "echo whole"


def test_a_failed_install_says_what_to_do_and_leaves_nothing(install_on, tmp_path):
    with pytest.raises(SetupError, match=r"build_llamacpp\.sh"):
        install_on("__linux", {"cpu*": "exit 1"})
    assert not (tmp_path / "prefix").exists()
