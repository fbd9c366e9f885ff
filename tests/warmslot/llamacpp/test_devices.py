"""The GPU listings are from users' public reports: ollama 16508, llama.cpp 16659 and ardanlabs/kronk 10.

The others are filled in from the format strings of build 10472.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmslot.errors import SetupError
from warmslot.llamacpp.advice import Hardware, advice
from warmslot.llamacpp.binary import Binary, cpu_features_in
from warmslot.llamacpp.devices import Device, gpu_failure_in, gpus_in, gpus_used, placements
from warmslot.platform.machine import Memory

CUDA = """Available devices:
  CUDA0: NVIDIA GeForce RTX 3080 Ti (11909 MiB, 11650 MiB free)
  CUDA1: NVIDIA RTX PRO 4000 Blackwell SFF Edition (24026 MiB, 23795 MiB free)
ggml_cuda_init: found 2 CUDA devices (Total VRAM: 35936 MiB):
  Device 0: NVIDIA GeForce RTX 3080 Ti, compute capability 8.6, VMM: yes, VRAM: 11909 MiB
"""
METAL = (
    "Available devices:\n  Metal: Apple M4 Max (98304 MiB, 98303 MiB free)\n  BLAS: Accelerate (0 MiB, 0 MiB free)\n"
)
VULKAN = "Available devices:\n  Vulkan0: NVIDIA GeForce RTX 2060 (6144 MiB, 5136 MiB free)\n"
MTL = METAL.replace("Metal:", "MTL0:")
LAPTOP = """0.00.111.510 D ggml_vulkan: 0 = Intel(R) Graphics (RPL-P) (Intel open-source Mesa driver) | uma: 1 | fp16: 1
0.00.111.520 D ggml_vulkan: 1 = NVIDIA GeForce RTX 2060 (NVIDIA) | uma: 0 | fp16: 1
Available devices:
  Vulkan0: Intel(R) Graphics (RPL-P) (23866 MiB, 21479 MiB free)
  Vulkan1: NVIDIA GeForce RTX 2060 (6144 MiB, 5136 MiB free)
"""
TWO_BACKENDS = VULKAN.replace("  Vulkan0", "  CUDA0: NVIDIA GeForce RTX 2060 (5737 MiB, 5136 MiB free)\n  Vulkan0")
NO_DRIVER = "ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient for CUDA runtime version"
CPU = "Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)\n"
PLAIN = ["I system_info: n_threads = 2 (n_threads_batch = 2) / 2 | CPU : SSE3 = 1 | LLAMAFILE = 1 | OPENMP = 1 |"]
NATIVE = ["I system_info: n_threads = 4 (n_threads_batch = 4) / 24 | CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1 | FMA = 1 |"]

DESKTOP = Hardware.of({"fpu", "avx", "avx2"}, "")
NVIDIA = Hardware.of({"avx2"}, "GPU 0: NVIDIA GeForce RTX 3080 Ti (UUID: GPU-0)\n")
MAC = Hardware("metal", ["Apple silicon"], [])


@pytest.mark.parametrize(
    ("listing", "names"),
    [
        (CUDA, ["CUDA0", "CUDA1"]),
        (METAL, ["Metal"]),
        (MTL, ["MTL0"]),
        (VULKAN, ["Vulkan0"]),
        (LAPTOP, ["Vulkan0", "Vulkan1"]),
        (CPU, []),
        ("Available devices:\n  (none)", []),
    ],
)
def test_only_gpus_are_listed(listing, names):
    assert [gpu.name for gpu in gpus_in(listing)] == names


@pytest.mark.parametrize(
    ("replicas", "listing", "chosen", "args", "expected"),
    [
        (1, CUDA, None, [], [""]),
        (2, CUDA, None, [], ["--device CUDA0", "--device CUDA1"]),
        (3, CUDA, None, [], ["--device CUDA0", "--device CUDA1", "--device CUDA0"]),
        (1, CUDA, ["CUDA1", "CUDA0"], [], ["--device CUDA1,CUDA0"]),
        (2, CUDA, ["CUDA1"], [], ["--device CUDA1"] * 2),
        (2, CUDA, None, ["-ts", "1,2"], ["", ""]),
        (2, LAPTOP, None, [], ["--device Vulkan1"] * 2),
        (2, TWO_BACKENDS, None, [], ["--device CUDA0"] * 2),
        (2, CUDA, ["cpu"], [], ["--device none --threads 4"] * 2),
        (2, CUDA, None, ["-ngl", "0"], ["--threads 4"] * 2),
        (3, CPU, None, [], ["--threads 2"] * 3),
        (2, CPU, None, ["-t", "7"], ["", ""]),
        (1, CPU, None, [], [""]),
    ],
)
def test_replicas_share_the_machine(replicas, listing, chosen, args, expected):
    assert [" ".join(flags) for flags in placements(replicas, gpus_in(listing), chosen, args, cores=8)] == expected


@given(st.integers(2, 16), st.integers(1, 16))
def test_every_gpu_is_used_and_none_much_more_than_another(replicas, count):
    gpus = [Device(f"CUDA{number}", "", 1, 1) for number in range(count)]
    used = [name for _, names in placements(replicas, gpus, None, [], 8) for name in names.split(",")]
    loads = [used.count(gpu.name) for gpu in gpus]
    assert min(loads) >= max(1, max(loads) - 1)


@pytest.mark.parametrize(
    ("listing", "shared"), [(CUDA, [False, False]), (METAL, [True]), (MTL, [True]), (LAPTOP, [True, False])]
)
def test_a_gpu_that_draws_on_ram_is_told(listing, shared):
    assert [gpu.shares_ram(Memory(2**35, 2**35)) for gpu in gpus_in(listing)] == shared


def test_an_integrated_gpu_is_used_if_it_is_chosen_or_alone():
    integrated, _ = gpus = gpus_in(LAPTOP)
    assert gpus_used(gpus, None, ["-dev", "Vulkan0"]) == gpus_used([integrated], None, []) == [integrated]


@pytest.mark.parametrize(
    "reason",
    [
        NO_DRIVER,
        "ggml_cuda_init: failed to initialize ROCm: no ROCm-capable device is detected",
        "cudaMemGetInfo failed (out of memory)",
        "ggml_vulkan: Error: Vulkan 1.2 required.",
        "ggml_metal_device_init: error: failed to create command queue",
        "failed to load /opt/libggml-cuda.so: libcudart.so.13: cannot open shared object file",
    ],
)
def test_a_backends_reason_for_failing_is_found(reason):
    assert gpu_failure_in(f"0.00.011.510 E {reason}\n{CPU}") == reason
    assert gpu_failure_in(CUDA + METAL + LAPTOP) is None


def test_an_unknown_device_is_named():
    with pytest.raises(SetupError, match="no device `CUDA7`"):
        placements(1, gpus_in(CUDA), ["CUDA7"], [], 8)


@pytest.mark.parametrize(
    ("machine", "listing", "log", "uses_gpu", "said"),
    [
        (DESKTOP, CPU, PLAIN, False, ["AVX2"]),
        (DESKTOP, CPU, NATIVE, False, []),
        (DESKTOP, CPU, [], False, []),
        (NVIDIA, CPU, NATIVE, False, [" --backend cuda"]),
        (MAC, CPU, [], False, [" --backend metal"]),
        (MAC, METAL, [], True, []),
        (NVIDIA, CUDA, PLAIN, True, []),
        (NVIDIA, CUDA, PLAIN, False, ["CUDA0 is unused", "AVX2"]),
        (NVIDIA, f"{NO_DRIVER}\n{CPU}", NATIVE, False, [NO_DRIVER]),
        (DESKTOP, f"{NO_DRIVER}\n{CPU}", NATIVE, False, [NO_DRIVER]),
    ],
)
def test_unused_speed_is_pointed_out(machine, listing, log, uses_gpu, said):
    binary = Binary(None, frozenset(), gpus_in(listing), cpu_features_in("\n".join(log)), [], gpu_failure_in(listing))
    notes = list(advice(machine, binary, uses_gpu=uses_gpu))
    assert all(part in note for part, note in zip(said, notes, strict=True))
