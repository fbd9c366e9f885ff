"""Choosing among the tested release's archives."""

import platform

import pytest

from warmslot.llamacpp.builds import TESTED_TAG, Backend
from warmslot.provision.jobs import known_releases
from warmslot.provision.jobs.host import Host, Nvidia

OTHERS = ["ubuntu-sycl-fp16-x64.tar.gz", "ubuntu-openvino-2026.4.1-x64.tar.gz", "android-arm64.tar.gz"]
PREFIX = f"llama-{TESTED_TAG}-bin-"


def chosen(host, backend):
    names = host.archives([*known_releases.FILES, *(PREFIX + other for other in OTHERS)], Backend(backend))
    return [name.removeprefix(PREFIX).removesuffix(".tar.gz") for name in names]


@pytest.mark.parametrize(
    ("system", "architecture", "backend", "expected"),
    [
        ("ubuntu", "x64", "cpu", ["ubuntu-x64"]),
        ("ubuntu", "x64", "rocm", ["ubuntu-rocm-10.0-x64"]),
        ("ubuntu", "x64", "metal", []),
        ("ubuntu", "arm64", "vulkan", ["ubuntu-vulkan-arm64"]),
        ("ubuntu", "arm64", "rocm", []),
        ("ubuntu", "riscv64", "cpu", []),
        ("macos", "arm64", "metal", ["macos-arm64"]),
        ("macos", "arm64", "cpu", ["macos-arm64"]),
        ("macos", "x64", "cpu", ["macos-x64"]),
        ("macos", "x64", "metal", []),
    ],
)
def test_the_archive_fits_the_system_and_backend(system, architecture, backend, expected):
    assert chosen(Host(system, architecture), backend) == expected


@pytest.mark.parametrize(
    ("driver", "gpus", "toolkits"),
    [
        ((13, 4), [(9, 0)], ["13.4", "12.8"]),
        ((13, 0), [(8, 9)], ["13.4", "12.8"]),
        ((13, 0), [(9, 0)], ["12.8"]),
        ((13, 4), [(8, 9), (6, 1)], ["12.8"]),
        ((12, 2), [(8, 6)], ["12.8"]),
        ((12, 2), [(7, 5)], []),
        ((11, 8), [(8, 6)], []),
    ],
)
def test_the_toolkit_fits_the_driver_and_every_gpu(driver, gpus, toolkits):
    host = Host("ubuntu", "x64", nvidia=Nvidia(driver, frozenset(gpus)))
    assert chosen(host, "cuda") == [f"ubuntu-cuda-{toolkit}-x64" for toolkit in toolkits]


def test_an_nvidia_driver_is_read_from_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr("warmslot.platform.machine.find_library", lambda name: name == "vulkan")
    assert Host.detect().nvidia is None
    (smi := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\ncase $1 in --query*) printf '8.6\\n12.0\\n' ;;\n"
        "*) echo '| NVIDIA-SMI 580.65.06   Driver Version: 580.65.06   CUDA Version: 13.0 |' ;; esac\n"
    )
    smi.chmod(0o755)
    host = Host.detect()
    assert (host.architecture, host.nvidia) == ("arm64", Nvidia((13, 0), frozenset({(8, 6), (12, 0)})))
    assert (host.gpu_backends[0], host.gpu_backends[-1]) == (Backend.CUDA, Backend.VULKAN)


@pytest.mark.parametrize(("processor", "backends"), [("arm64", (Backend.METAL,)), ("x86_64", ())])
def test_only_apple_silicon_has_metal(monkeypatch, processor, backends):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: processor)
    assert Host.detect().gpu_backends == backends
