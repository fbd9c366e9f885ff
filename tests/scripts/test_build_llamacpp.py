"""The build script, on a stand-in CMake project and pretend hardware."""

import shutil
from pathlib import Path

import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix

from warmslot import paths
from warmslot.provision import find_llama_server
from warmslot.provision.builds import TESTED_BUILD

SCRIPT = Path(__file__).parents[2] / "scripts/build_llamacpp.sh"
STAND_IN = Path(__file__).parent / "stand_in"


@pytest.fixture(autouse=True)
def linux_with_tools(machine):
    machine.install("cmake", "ninja", "git")
    machine.fake("c++", "exit 0")
    pretend(machine, "Linux", "x86_64")
    machine.env |= {
        "WARMSLOT_HOME": str(machine.folder / "warm slot"),
        "CUDA_HOME": str(machine.folder / "cuda"),
    }


@pytest.fixture
def server(machine):
    return machine.folder / "warm slot/bin/llama-server"


def pretend(machine, system, processor):
    machine.fake("uname", f"case $1 in -m) echo {processor} ;; *) echo {system} ;; esac")


def add_gpus(machine, *capabilities):
    listing = "\\n".join(capabilities)
    machine.fake("nvidia-smi", f'case $1 in -L) echo "GPU 0: Card" ;; *) printf "{listing}\\n" ;; esac')


def build(machine, server, *options):
    result = machine.run(SCRIPT, *options)
    assert result.returncode == 0, result.stderr
    return dict(line.split("=", 1) for line in machine.run(server).stdout.splitlines())


def test_a_cpu_build_lands_where_warmslot_looks_first(machine, server, monkeypatch):
    settings = build(machine, server, "--source", STAND_IN, "--jobs=1")
    expected = {
        "type": "Release",
        "shared": "OFF",
        "tests": "OFF",
        "examples": "OFF",
        "native": "ON",
        "cuda": "",
    }
    assert settings.items() >= expected.items()
    assert [entry.name for entry in server.parents[1].iterdir()] == ["bin"]
    monkeypatch.setenv("WARMSLOT_HOME", machine.env["WARMSLOT_HOME"])
    assert find_llama_server(None) == server


def test_nvidia_gpus_choose_cuda_for_their_architectures(machine, server):
    add_gpus(machine, "12.0", "8.6", "8.6")
    nvcc = machine.fake(machine.folder / "cuda/bin/nvcc", "exit 0")
    settings = build(machine, server, "--source", STAND_IN)
    assert (settings["cuda"], settings["architectures"], settings["nvcc"]) == ("ON", "86;120", str(nvcc))


@pytest.mark.parametrize(("backend", "metal"), [("auto", "ON"), ("cpu", "OFF")])
def test_apple_silicon_chooses_metal_unless_told_otherwise(machine, server, backend, metal):
    pretend(machine, "Darwin", "arm64")
    assert build(machine, server, "--source", STAND_IN, "--backend", backend)["metal"] == metal


def test_the_tested_tag_is_fetched_unless_another_is_named(machine, server):
    upstream = shutil.copytree(STAND_IN, machine.folder / "upstream")
    git = ["git", "-C", upstream, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in ("init", "add .", "commit -m Start", f"tag b{TESTED_BUILD}", "tag b1"):
        machine.run(*git, *step.split()).check_returncode()
    machine.env |= {
        "GIT_ALLOW_PROTOCOL": "file",
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{upstream.as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/ggml-org/llama.cpp",
    }
    assert build(machine, server)["number"] == TESTED_BUILD
    assert build(machine, server, "--ref", "b1")["number"] == "1"
    assert "could not fetch b2" in machine.run(SCRIPT, "--ref", "b2").stderr


def test_a_server_that_does_not_run_leaves_the_old_one(machine, server):
    machine.fake(server, "echo old")
    broken = shutil.copytree(STAND_IN, machine.folder / "broken source")
    (broken / "llama-server.in").write_text("#!/bin/sh\nexit 1\n")
    result = machine.run(SCRIPT, "--source", broken.name)
    assert (result.returncode, machine.run(server).stdout) == (1, "old\n")
    assert "does not run" in result.stderr


def test_a_dry_run_prints_the_commands_and_changes_nothing(machine):
    result = machine.run(SCRIPT, "--dry-run", "--jobs", "3", "--prefix", "elsewhere")
    assert result.returncode == 0
    assert "--target llama-server --parallel 3" in result.stdout
    assert f"llama_server: {machine.folder}/elsewhere/bin/llama-server" in result.stderr
    assert list(machine.folder.iterdir()) == [machine.bin]


@pytest.mark.parametrize(("system", "folders"), [("Linux", Unix), ("Darwin", MacOS)])
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_DATA_HOME": "/data"},
        {"XDG_DATA_HOME": "relative"},
        {"WARMSLOT_HOME": "~/w"},
        {"WARMSLOT_HOME": "w"},
    ],
)
def test_the_default_prefix_is_warmslots_home(machine, monkeypatch, system, folders, variables):
    pretend(machine, system, "x86_64")
    machine.env |= {"WARMSLOT_HOME": "", "XDG_DATA_HOME": ""} | variables
    for name, value in machine.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(machine.folder)
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: folders(name).user_data_path)
    assert f"(default: {paths.home()})" in machine.run(SCRIPT, "--help").stdout


@pytest.mark.parametrize(
    ("tool", "named"), [("cmake", "cmake"), ("ninja", "make"), ("c++", "a C++ compiler"), ("git", "git")]
)
def test_a_missing_prerequisite_is_named(machine, tool, named):
    (machine.bin / tool).unlink()
    assert f"error: missing {named}" in machine.run(SCRIPT, "--dry-run").stderr


def test_a_gpu_without_the_toolkit_is_not_quietly_left_idle(machine):
    add_gpus(machine, "8.9")
    assert "missing nvcc" in machine.run(SCRIPT, "--dry-run").stderr


def test_cuda_without_a_gpu_needs_its_architecture_named(machine):
    machine.fake("nvcc", "exit 0")
    assert "CUDAARCHS" in machine.run(SCRIPT, "--dry-run", "--backend", "cuda").stderr
    machine.env["CUDAARCHS"] = "90"
    assert "ARCHITECTURES=90" in machine.run(SCRIPT, "--dry-run", "--backend", "cuda").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--backend rocm", "not rocm"),
        ("--backend metal", "needs macOS"),
        ("--jobs 0", "--jobs must be"),
        ("--ref", "--ref needs a value"),
        ("--source nowhere", "no CMakeLists.txt"),
        ("--source . --ref b1", "not both"),
        ("--fast", "unknown option --fast"),
    ],
)
def test_bad_options_are_refused(machine, options, message):
    result = machine.run(SCRIPT, "--dry-run", *options.split())
    assert result.returncode == 1
    assert message in result.stderr
