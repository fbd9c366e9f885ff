"""Finding llama-server, and installing it through the public functions and the command."""

import logging
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import QUICK, user
from tests.support.fake_releases import server_script, tarball
from warmslot.errors import SetupError
from warmslot.llamacpp import builds
from warmslot.llamacpp.builds import TESTED_TAG
from warmslot.provision import find_llama_server, install_llama_server, server
from warmslot.provision.jobs.host import Host

INSTALL = [sys.executable, "-m", "warmslot", "server", "install"]
pytestmark = pytest.mark.usefixtures("site")


def program(path, script="exit 0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def publish(site, tag=TESTED_TAG, script=None):
    host = Host.detect()
    name = f"llama-{tag}-bin-{host.system}-{host.architecture}.tar.gz"
    return site.publish(tag, name, tarball({"llama-server": script or server_script(tag)}))


def in_use():
    return subprocess.check_output([find_llama_server(None)], text=True).strip()


@pytest.fixture(scope="session")
def model():
    """Its scope has it made before the home is moved."""
    return models.one_layer_model()


@pytest.fixture
def conda(home):
    prefix = home / "servers/v1/conda-forge-9222"
    binary = program(prefix / "bin/llama-server", "echo conda")
    (prefix / "finished").touch()
    os.utime(prefix / "finished", (0, 0))  # It was the first choice, long ago.
    return binary


def test_the_search_goes_configured_built_named_path_conda(site, home, conda, tmp_path):
    assert find_llama_server(None) == conda
    on_path = program(tmp_path / "path/llama-server")
    assert find_llama_server(None) == on_path
    assert not site.requests
    publish(site)
    assert install_llama_server() == find_llama_server(None) != on_path
    built = program(home / "bin/llama-server")
    assert find_llama_server(None) == built
    assert find_llama_server(on_path) == on_path
    assert conda.exists()


def test_a_first_runs_install_is_found_with_no_network_or_large_import_and_gives_way_to_path(site, tmp_path):
    publish(site)
    installed = find_llama_server(None)
    site.requests.clear()
    script = "import sys, warmslot.provision as p; print(p.find_llama_server(None), *sys.modules, sep='\\n')"
    found, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (found, site.requests) == (str(installed), [])
    assert not {"aiohttp", "rattler", "tarfile"} & set(modules)
    on_path = program(tmp_path / "path/llama-server")
    assert find_llama_server(None) == on_path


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


@pytest.mark.parametrize("other", ["echo 'usage: llama serve [--help]'", "exit 2", "exec /bin/sleep 600"])
def test_llama_on_path_counts_only_if_it_serves_as_llama_server_does(
    other, conda, server_binary, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "first"), str(tmp_path / "second")]))
    program(tmp_path / "first/llama", other)
    with monkeypatch.context() as impatient:
        impatient.setattr(server, "_HELP_SECONDS", 0.2)
        assert find_llama_server(None) == conda
    script = f'[ "$1" = serve ] && shift && PATH={os.defpath} exec {shlex.quote(str(server_binary))} "$@"'
    llama = program(tmp_path / "second/llama", script)
    assert find_llama_server(None) == llama
    plain = program(tmp_path / "second/llama-server")
    assert find_llama_server(None) == plain


@pytest.mark.parametrize(("unmet", "command"), [(None, "warmslot server install"), ("glibc", "build_llamacpp.sh")])
def test_a_user_of_condas_build_is_told_once_what_would_get_a_newer_one(conda, caplog, monkeypatch, unmet, command):
    monkeypatch.setattr(builds, "unmet_requirement", lambda: unmet)
    caplog.set_level(logging.INFO)
    assert find_llama_server(None) == find_llama_server(None) == conda
    assert caplog.text.count(command) == 1


def test_a_first_run_installs_the_tested_build_and_serves_with_it(server_binary, model, site, tmp_path):
    publish(site, script=f'#!/bin/sh\nPATH={os.defpath} exec {shlex.quote(str(server_binary))} "$@"\n')
    with Warmslot(tmp_path, QUICK | {"model": model}, llama_server=None) as warmslot:
        assert warmslot.chat([user("Hello")])["usage"]["completion_tokens"] == 1
    assert f"Using llama.cpp {TESTED_TAG}" in warmslot.log
    assert find_llama_server(None).parent.name.startswith(TESTED_TAG)


def test_two_first_runs_at_once_download_once(site, caplog):
    caplog.set_level(logging.INFO)
    site.stall = publish(site)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(find_llama_server, None) for _ in range(2)]
        try:
            wait_for(lambda: site.stalled.is_set() and "Waiting for another" in caplog.text, "both processes")
        finally:
            site.resume.set()
    assert runs[0].result() == runs[1].result()
    assert site.downloads == [site.stall]


def test_a_killed_install_keeps_the_former_build_and_is_cleared_up(site, home, conda):
    site.stall = publish(site)
    with subprocess.Popen(INSTALL, stderr=subprocess.PIPE, text=True) as command:
        assert site.stalled.wait(60)
        (job,) = psutil.Process(command.pid).children()
        job.kill()
        assert "was killed" in command.stderr.read()
    assert in_use() == "conda"
    assert (home / "servers/v2/partial").exists()
    site.resume.set()
    install_llama_server()
    assert in_use() == TESTED_TAG
    assert not (home / "servers/v2/partial").exists()


@pytest.mark.parametrize("record", ["", "[]", '{"folder": 1, "explicit": true}', '{"folder": "b1", "explicit": true}'])
def test_a_damaged_record_counts_as_none(home, conda, record):
    (home / "servers/v2").mkdir()
    (home / "servers/v2/selection.json").write_text(record)
    assert find_llama_server(None) == conda


def test_the_command_changes_the_build_and_says_when_another_comes_first(site, home):
    def run(*options):
        return subprocess.run([*INSTALL, *options], capture_output=True, text=True)

    publish(site, "b12000")
    done = run("--build", "12000", "--backend", "cpu")
    assert (done.returncode, in_use()) == (0, "b12000")
    assert str(find_llama_server(None)) in done.stdout

    failed = run("--build", "b1")
    assert (failed.returncode, failed.stderr, in_use()) == (1, f"There is no release b1 at {site.url}.\n", "b12000")

    built = program(home / "bin/llama-server")
    assert f"{built} comes first" in run("--build", "b12000").stdout


@pytest.mark.parametrize(
    ("build", "backend", "problem"),
    [
        ("master", "auto", "not a llama.cpp release"),
        ("../b1", "auto", "not a llama.cpp release"),
        ("", "auto", "not a llama.cpp release"),
        ("b1", "sycl", "no backend 'sycl'. Choose from auto, cuda, rocm"),
    ],
)
def test_a_bad_tag_or_backend_is_refused_before_any_request(site, build, backend, problem):
    with pytest.raises(SetupError, match=problem):
        install_llama_server(build, backend)
    assert not site.requests
