"""VULKAN and CPU are cut from real logs. The others are filled in from the format strings of build 10472."""

import pytest

from warmslot.llamacpp.advice import layer_advice
from warmslot.llamacpp.devices import MB
from warmslot.llamacpp.load_report import LoadReport

VULKAN = """\
I common_params_fit_impl: cannot meet free memory target of 22900 MiB, need to reduce device memory by 45 MiB
I common_params_fit_impl:   - Vulkan0 (llvmpipe (LLVM 21.1.8, 256 bits)):  6 layers,    222 MiB used,  22926 MiB free
I common_fit_params: fitting params to free memory took 0.42 seconds
I llama_prepare_model_devices: using device Vulkan0 (llvmpipe (LLVM 21.1.8, 256 bits)) (unknown id) - 23148 MiB free
I load_tensors: offloaded 6/9 layers to GPU
I load_tensors:      Vulkan0 model buffer size =    17.47 MiB
I load_tensors:  Vulkan_Host model buffer size =    15.28 MiB
I llama_context: Vulkan_Host  output buffer size =     0.75 MiB
I llama_kv_cache:        CPU KV buffer size =    96.00 MiB
I llama_kv_cache:    Vulkan0 KV buffer size =   160.00 MiB
I llama_kv_cache: size =  256.00 MiB (  8192 cells,   8 layers,  4/1 seqs), K (f16):  128.00 MiB, V (f16):  128.00 MiB
I sched_reserve:    Vulkan0 compute buffer size =    44.75 MiB
I sched_reserve: Vulkan_Host compute buffer size =    12.27 MiB
"""
CPU = """\
I sched_reserve:        CPU compute buffer size =   100.39 MiB
I common_params_fit_impl: cannot meet free memory target of 900000 MiB, need to reduce device memory by 880226 MiB
W common_fit_params: failed to fit params to free device memory: was unable to fit model into system memory
I common_fit_params: fitting params to free memory took 0.35 seconds
I load_tensors: offloaded 9/9 layers to GPU
I load_tensors:   CPU_Mapped model buffer size =    32.75 MiB
I llama_kv_cache:        CPU KV buffer size =   256.00 MiB
I sched_reserve:        CPU compute buffer size =    96.25 MiB
I sched_reserve:        CPU compute buffer size =    96.25 MiB
"""
TWO_CUDA = """\
I common_params_fit_impl: cannot meet free memory targets on all devices, need to use 25599 MiB less in total
I common_params_fit_impl: context size reduced from 131072 to 32768 -> need 24576 MiB less memory in total
I load_tensors: offloaded 65/65 layers to GPU
I common_fit_params: fitting params to free memory took 2.10 seconds
I llama_prepare_model_devices: using device CUDA0 (NVIDIA GeForce RTX 3060) (0000:01:00.0) - 11800 MiB free
I llama_prepare_model_devices: using device CUDA1 (NVIDIA GeForce RTX 3060) (0000:02:00.0) - 11800 MiB free
I load_tensors: offloaded 61/65 layers to GPU
I load_tensors:   CPU_Mapped model buffer size =  1500.00 MiB
I load_tensors:        CUDA0 model buffer size =  6000.00 MiB
I load_tensors:        CUDA1 model buffer size =  6100.00 MiB
I llama_kv_cache:        CPU KV buffer size =   512.00 MiB
I llama_kv_cache:      CUDA0 KV buffer size =  3840.00 MiB
I llama_kv_cache:      CUDA1 KV buffer size =  3840.00 MiB
I llama_kv_cache: size = 8192.00 MiB ( 32768 cells,  64 layers,  4/1 seqs), K (f16): 4096.00 MiB, V (f16): 4096.00 MiB
I sched_reserve:  CUDA_Host compute buffer size =    74.00 MiB
"""
EXPERTS = """\
I common_params_fit_impl: cannot meet free memory target of 1024 MiB, need to reduce device memory by 9000 MiB
I common_params_fit_impl:   - CUDA0 (NVIDIA GeForce RTX 3060): 49 layers (24 overflowing),  10700 MiB used,   1100 MiB
I common_fit_params: fitting params to free memory took 3.00 seconds
I llama_prepare_model_devices: using device CUDA0 (NVIDIA GeForce RTX 3060) (0000:01:00.0) - 11800 MiB free
I load_tensors: offloaded 49/49 layers to GPU
I load_tensors:        CUDA0 model buffer size =  9600.00 MiB
I llama_kv_cache:      CUDA0 KV buffer size =   768.00 MiB
I llama_kv_cache: size =  768.00 MiB (  8192 cells,  48 layers,  4/1 seqs), K (f16):  384.00 MiB, V (f16):  384.00 MiB
"""
METAL = """\
I llama_prepare_model_devices: using device MTL0 (Apple M4 Max) (unknown id) - 98303 MiB free
I load_tensors: offloaded 37/37 layers to GPU
I load_tensors:   CPU_Mapped model buffer size =   334.00 MiB
I load_tensors:  MTL0_Mapped model buffer size =  4789.00 MiB
I llama_kv_cache:       MTL0 KV buffer size =  1152.00 MiB
I llama_memory_recurrent:       MTL0 RS buffer size =    50.00 MiB
I sched_reserve:       MTL0 compute buffer size =   305.00 MiB
"""


@pytest.mark.parametrize(
    ("log", "place", "megabytes", "kv_megabytes"),
    [
        (VULKAN, "Vulkan0 (llvmpipe (LLVM 21.1.8, 256 bits)), 6 of 9 layers", {"Vulkan0": 222, "RAM": 124}, 256),
        (CPU, "CPU", {"RAM": 385}, 256),
        (TWO_CUDA, "and CUDA1 (NVIDIA GeForce RTX 3060), 61 of 65", {"CUDA0": 9840, "CUDA1": 9940, "RAM": 2086}, 8192),
        (METAL, "MTL0 (Apple M4 Max), 37 of 37 layers", {"MTL0": 6296, "RAM": 334}, 1202),
        ("", "CPU", {}, 0),
    ],
)
def test_the_log_tells_where_a_model_is(log, place, megabytes, kv_megabytes):
    report = LoadReport.of(log.splitlines())
    assert place in str(report)
    assert {name: size // MB for name, size in report.memory.items()} == megabytes
    assert report.kv_bytes == kv_megabytes * MB


@pytest.mark.parametrize(
    ("log", "context", "said"),
    [
        (VULKAN, 8192, ["Only 6 of 9 layers are on the GPU. All would fit with a context of 6,656 tokens"]),
        (TWO_CUDA, 32768, ["Only 61 of 65 layers are on the GPU. All would fit with a context of 28,672 tokens"]),
        (EXPERTS, 8192, ["The experts of 24 of 49 layers are on the CPU. At no context would all fit"]),
        (METAL.replace("37/37", "20/37"), 8192, ["Only 20 of 37 layers are on the GPU. Leave out -ngl"]),
        (METAL, 8192, []),
        (CPU, 8192, []),
    ],
)
def test_layers_on_the_cpu_are_told_with_the_context_at_which_all_would_fit(log, context, said):
    notes = layer_advice(LoadReport.of(log.splitlines()), context)
    assert all(note.startswith(start) for start, note in zip(said, notes, strict=True))
