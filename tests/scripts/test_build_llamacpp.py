"""The build script, on a stand-in CMake project and pretend hardware."""

import shutil
from pathlib import Path

import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix

from warmslot import paths
from warmslot.llamacpp.builds import TESTED_BUILD
from warmslot.provision import find_llama_server

SCRIPT = Path(__file__).parents[2] / "scripts/build_llamacpp.sh"
STAND_IN = Path(__file__).parent / "stand_in"
AMD, INTEL = "0x1002", "0x8086"


@pytest.fixture(autouse=True)
def linux_with_tools(machine):
    machine.install("cmake", "ninja", "git")
    machine.fake("c++", "exit 0")
    pretend(machine, "Linux", "x86_64")
    machine.env |= {
        "WARMSLOT_HOME": str(machine.folder / "warm slot"),
        "CUDA_HOME": str(machine.folder / "cuda"),
        "ROCM_PATH": str(machine.folder / "rocm"),
        "SYSFS_PATH": str(machine.folder / "sys"),
    }


@pytest.fixture
def server(machine):
    return machine.folder / "warm slot/bin/llama-server"


def pretend(machine, system, processor):
    machine.fake("uname", f"case $1 in -m) echo {processor} ;; *) echo {system} ;; esac")


def add_gpus(machine, *capabilities):
    listing = "\\n".join(capabilities)
    machine.fake("nvidia-smi", f'case $1 in -L) echo "GPU 0: Card" ;; *) printf "{listing}\\n" ;; esac')


def add_render_node(machine, vendor):
    (device := machine.folder / "sys/class/drm/renderD128/device").mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")


def add_rocm(machine):
    machine.fake(machine.folder / "rocm/bin/hipconfig", "case $1 in -l) echo /rocm/llvm/bin ;; -R) echo /rocm ;; esac")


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
        "ui": "OFF OFF",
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
    later = ["commit --allow-empty -m Next"] * 2 + ["tag v1.0.0", "branch topic", "config uploadpack.allowFilter true"]
    for step in ("init", "add .", "commit -m Start", f"tag b{TESTED_BUILD}", "tag b1", *later):
        machine.run(*git, *step.split()).check_returncode()
    machine.env |= {
        "GIT_ALLOW_PROTOCOL": "file",
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{upstream.as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://github.com/ggml-org/llama.cpp",
    }
    assert build(machine, server)["number"] == TESTED_BUILD
    assert build(machine, server, "--ref", "b1")["number"] == "1"
    for ref, is_dev in {"v1.0.0": "OFF", "topic": ""}.items():
        assert build(machine, server, "--ref", ref).items() >= {"number": "3", "dev": is_dev}.items()
    assert "could not fetch b2" in machine.run(SCRIPT, "--ref", "b2").stderr


@pytest.mark.parametrize(
    ("vendor", "tools", "backend"),
    [
        (AMD, "rocm glslc", "rocm"),
        (AMD, "glslc", "vulkan"),
        (INTEL, "rocm glslc", "vulkan"),
        (INTEL, "", "cpu"),
        ("0x1af4", "rocm glslc", "cpu"),
    ],
)
def test_other_gpus_choose_rocm_or_vulkan_by_the_tools_present(machine, vendor, tools, backend):
    add_render_node(machine, vendor)
    if "rocm" in tools:
        add_rocm(machine)
    if "glslc" in tools:
        machine.fake("glslc", "exit 0")
    result = machine.run(SCRIPT, "--dry-run")
    assert (result.returncode, f"Backend: {backend}" in result.stderr) == (0, True)
    assert ("-DGGML_VULKAN=ON" in result.stdout) == (backend == "vulkan")
    assert ("the GPU will be unused" in result.stderr) == (not tools)


def test_rocm_is_built_with_its_own_compiler(machine, server):
    add_rocm(machine)
    machine.env["GPU_TARGETS"] = "gfx1100;gfx1030"
    settings = build(machine, server, "--source", STAND_IN, "--backend", "rocm")
    assert settings.items() >= {"rocm": "ON", "hip": "/rocm/llvm/bin/clang /rocm", "targets": "gfx1100;gfx1030"}.items()
    assert settings["pic"] == "ON"


@pytest.mark.parametrize(("toolkit", "oldest", "status"), [("13.0", "6.1", 1), ("13.0", "7.5", 0), ("12.8", "6.1", 0)])
def test_a_gpu_too_old_for_the_toolkit_is_explained(machine, toolkit, oldest, status):
    add_gpus(machine, "12.0", oldest)
    machine.fake("nvcc", f"echo Cuda compilation tools, release {toolkit}, V{toolkit}.1")
    result = machine.run(SCRIPT, "--dry-run")
    assert result.returncode == status
    assert ("can't build for architecture 61" in result.stderr) == bool(status)


@pytest.mark.parametrize("target", ["ggml-rpc-server", "rpc-server"])
def test_rpc_server_is_installed_beside_the_server_under_one_name(machine, server, target):
    source = shutil.copytree(STAND_IN, machine.folder / "source")
    listing = source / "tools/rpc/CMakeLists.txt"
    listing.write_text(listing.read_text().replace("ggml-rpc-server", target))
    assert build(machine, server, "--source", source)["rpc"] == "ON"
    assert sorted(entry.name for entry in server.parent.iterdir()) == ["llama-server", "rpc-server"]


@pytest.mark.parametrize("options", ["--no-rpc", "-- -DGGML_RPC=OFF"])
def test_rpc_can_be_left_out(machine, server, options):
    assert build(machine, server, "--source", STAND_IN, *options.split())["rpc"] == "OFF"
    assert list(server.parent.iterdir()) == [server]


def test_the_page_is_built_on_request_and_extra_flags_prevail(machine, server):
    settings = build(machine, server, "--source", STAND_IN, "--ui", "--", "-DGGML_NATIVE=OFF", "-DGPU_TARGETS=a b")
    assert settings.items() >= {"ui": "ON ON", "native": "OFF", "targets": "a b"}.items()


def test_a_server_that_does_not_run_leaves_the_old_one(machine, server):
    machine.fake(server, "echo old")
    broken = shutil.copytree(STAND_IN, machine.folder / "broken source")
    (broken / "llama-server.in").write_text("#!/bin/sh\nexit 1\n")
    result = machine.run(SCRIPT, "--source", broken.name)
    assert (result.returncode, machine.run(server).stdout) == (1, "old\n")
    assert "does not run" in result.stderr


def test_a_cuda_build_is_tried_on_the_toolkits_stub_where_there_is_no_driver(machine, server):
    machine.fake("nvcc", "exit 0")
    machine.env["CUDAARCHS"] = "90"
    stub = machine.fake(machine.folder / "cuda/lib64/stubs/libcuda.so", "")
    source = shutil.copytree(STAND_IN, machine.folder / "source")
    (source / "llama-server.in").write_text('#!/bin/sh\n[ -f "$LD_LIBRARY_PATH/libcuda.so.1" ]\n')
    found = f"-DCUDA_cuda_driver_LIBRARY:FILEPATH={stub}"
    assert machine.run(SCRIPT, "--source", source, "--backend", "cuda", "--", found).returncode == 0
    assert sorted(entry.name for entry in server.parent.iterdir()) == ["llama-server", "rpc-server"]


def test_a_dry_run_prints_the_commands_and_changes_nothing(machine):
    result = machine.run(SCRIPT, "--dry-run", "--jobs", "3", "--prefix", "elsewhere")
    assert result.returncode == 0
    assert "--target llama-server ggml-rpc-server --parallel 3" in result.stdout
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
        ("--backend sycl", "not sycl"),
        ("--backend rocm", "missing hipconfig"),
        ("--backend vulkan", "missing glslc"),
        ("-- -DBUILD_SHARED_LIBS=ON", "BUILD_SHARED_LIBS can't be turned on"),
        ("-- -D GGML_BACKEND_DL:BOOL=true", "GGML_BACKEND_DL can't be turned on"),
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
