"""The real server and the models that tests run on. Each is built once, and kept under Warmslot's home."""

import os
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path

from benchmarks.support import debian, model_builders, programs
from warmslot import paths
from warmslot.llamacpp.binary import command_of
from warmslot.provision import ModelFiles, fetch_model, find_llama_server
from warmslot.provision.files import exclusive, staged

# Raise this when a builder changes.
FORMAT_VERSION = 2
# Read at import, so that a test which moves WARMSLOT_HOME does not build everything again.
CACHE = paths.home() / "test-models" / f"v{FORMAT_VERSION}"
SMOLVLM = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"


@cache
def llama_server() -> Path:
    return Path(chosen).absolute() if (chosen := os.environ.get("TEST_SERVER")) else current_server()


@cache
def current_server() -> Path:
    """Debian's build where apt has it, or else the one that Warmslot would install."""
    if debian.mirror():
        return programs.prepared("debian-llama.cpp", debian.unpack_server) / "llama-server"
    return find_llama_server(None)


def conda_server() -> Path:
    """The build that Warmslot falls back to."""
    return programs.llama_server(9222)


@cache
def full_model() -> Path:
    """SmolLM2-135M-Instruct at Q8_0, from Warmslot's own converter."""
    return fetch_model("hf:HuggingFaceTB/SmolLM2-135M-Instruct").model


def one_layer_model() -> Path:
    """`full_model` cut to its first layer: the same token counts for a fraction of the work."""
    return built("one-layer.gguf", lambda path: model_builders.first_layer(full_model(), path))


def trained_model(layers: int) -> Path:
    """`full_model`'s first layers, unquantized. Trained weights show a wrong state, where random ones may hide it."""
    return built(f"trained-{layers}.gguf", lambda path: model_builders.trained(full_model(), path, layers))


def trained_sliding_model(layers: int) -> Path:
    """The same, with a window of 128 tokens in every other layer."""
    return built(f"trained-window-{layers}.gguf", lambda path: model_builders.trained(full_model(), path, layers, 128))


def tiny_model() -> Path:
    """A random-weight Llama of two narrow layers, with SmolLM2's vocabulary and template."""
    return built("tiny.gguf", lambda path: model_builders.llama(full_model(), path))


def sliding_window_model() -> Path:
    """A random-weight Gemma 3 with a window of 64 tokens, and SmolLM2's vocabulary and template."""
    return built("sliding-window.gguf", lambda path: model_builders.gemma3(full_model(), path))


def hybrid_model() -> Path:
    """A random-weight Qwen3.5, with SmolLM2's vocabulary and template, and the markers that a projector needs."""
    return built("hybrid.gguf", lambda path: model_builders.qwen35(one_layer_model(), path))


def hybrid_projector() -> Path:
    return built("hybrid-projector.gguf", lambda path: model_builders.projector(path, width=model_builders.WIDTH))


def large_state_model() -> Path:
    """A hybrid whose recurrent state takes 100 MB, whatever the length of the prompt."""
    geometry = model_builders.Geometry(layers=4, state=128, value_heads=512)
    return built("large-state.gguf", lambda path: model_builders.qwen35(full_model(), path, geometry))


def large_kv_model() -> Path:
    """Its KV cache takes 32 KB a token."""
    geometry = model_builders.Geometry(layers=8, heads=8, kv_heads=8, head=128)
    return built("large-kv.gguf", lambda path: model_builders.llama(full_model(), path, geometry))


def recurrent_model() -> Path:
    """A random-weight Mamba, with SmolLM2's vocabulary and template."""
    return built("recurrent.gguf", lambda path: model_builders.mamba(full_model(), path))


def tiny_projector() -> Path:
    """A random-weight vision projector that fits `one_layer_model`, and no other."""
    return built("projector.gguf", model_builders.projector)


def tiling_projector() -> Path:
    """The same, but it cuts a picture into up to nine tiles, so that its tokens depend on its shape."""
    return built("tiling-projector.gguf", lambda path: model_builders.projector(path, longest_edge=192))


@cache
def vision_model() -> ModelFiles:
    """SmolVLM-256M-Instruct and its projector, from Warmslot's own converter."""
    return fetch_model(SMOLVLM)


def built(name: str, build: Callable[[Path], object]) -> Path:
    path = CACHE / name
    with exclusive(path):
        if not path.exists():
            with staged(path) as scratch:
                build(scratch)
    return path


if __name__ == "__main__":
    for role, binary in {"End-to-end tests": llama_server(), "Contract tests, also": conda_server()}.items():
        said = subprocess.run([*command_of(binary), "--version"], capture_output=True, text=True, check=True).stderr
        print(f"{role}: {binary}, {next(line for line in said.splitlines() if 'version' in line)}")
    one_layer_model()  # Or else every worker's first test would wait for it.
