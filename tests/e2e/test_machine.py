"""`warmslot doctor`, `warmslot tune`, and each model's own binary and devices."""

import subprocess
import sys

import pytest
import yaml

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, free_port
from benchmarks.support.talk import user


def command(*args):
    return subprocess.run([sys.executable, "-m", "warmslot", *map(str, args)], capture_output=True, text=True)


def test_the_doctor_reports_each_model_and_fails_for_a_broken_one(tmp_path):
    plain = {"model": str(models.one_layer_model()), "context": 512}
    configured = {
        "chat": plain,
        "see": plain | {"mmproj": str(models.tiny_projector())},
        "broken": plain | {"args": "--no-such-flag"},
        "far": {"urls": [f"http://127.0.0.1:{free_port()}"]},
    }
    (tmp_path / "w.yaml").write_text(
        yaml.safe_dump({"llama_server": str(models.llama_server()), "models": configured}, sort_keys=False)
    )
    result = command("doctor", "--config", tmp_path / "w.yaml")
    binary, chat, see, broken, far = result.stdout.split("\nModel ")
    assert result.returncode == 1
    assert all(part in binary for part in (str(models.llama_server()), "CPU:", "GPU:", "images"))
    assert all(part in chat for part in ("512 tokens a conversation", "; snapshots", "Images: no"))
    assert "Images: yes" in see
    assert "--no-such-flag" in broken
    assert "does not answer" in far


@pytest.mark.parametrize(
    ("vision", "draft_seconds"), [(False, 0), (True, 0), pytest.param(False, 1, marks=pytest.mark.slow)]
)
def test_tune_prints_a_configuration_that_checks(tmp_path, vision, draft_seconds):
    model = {"model": str(models.one_layer_model()), "args": "--threads 1 --no-warmup"}
    model |= {"mmproj": str(models.tiny_projector())} if vision else {}
    (tmp_path / "w.yaml").write_text(
        yaml.safe_dump({"llama_server": str(models.llama_server()), "models": {"chat": model}})
    )
    sizes = ["--prompt-tokens", 100, "--reply-tokens", 2, "--repeats", 1, "--draft-seconds", draft_seconds]
    result = command("tune", "chat", "--config", tmp_path / "w.yaml", *sizes)
    assert all(f"{tried}: " in result.stderr for tried in ("defaults", "--flash-attn off", "--ubatch-size 64"))
    assert "failed" not in result.stderr
    assert ("Drafting, 3/4" in result.stderr) == bool(draft_seconds)
    assert "could not be measured" not in result.stdout
    assert ("an image" in result.stdout) == vision
    assert yaml.safe_load(result.stdout)["models"]["chat"]["args"][0] == "--no-warmup"
    (tmp_path / "tuned.yaml").write_text(result.stdout)
    assert command("check", tmp_path / "tuned.yaml").returncode == 0


def test_a_model_has_its_own_binary_and_environment_and_replicas_split_the_threads(tmp_path):
    binary = tmp_path / "own-server"
    binary.write_text(f'#!/bin/sh\nWRAPPED=yes exec {models.llama_server()} "$@"\n')
    binary.chmod(0o700)
    model = {"llama_server": binary, "env": {"COLOUR": "blue"}, "devices": "cpu", "replicas": 2, "context": 512}
    with Warmslot(tmp_path, model) as warmslot:
        assert warmslot.chat([user("Hello")])["choices"]
        assert len(warmslot.servers()) == 2
        for server in warmslot.servers():
            assert (server.environ()["WRAPPED"], server.environ()["COLOUR"]) == ("yes", "blue")
            assert "--device none --threads" in " ".join(server.cmdline())
