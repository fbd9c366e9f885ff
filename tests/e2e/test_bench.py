"""`warmslot bench`, on a real server."""

import json
import os
import subprocess
import sys

import yaml

from benchmarks.support import models

TOKENS = 400


def bench(folder, *args, model=None):
    chat = {"model": str(model or models.tiny_model()), "args": "--threads 1"}
    config = {"llama_server": str(models.llama_server()), "state_dir": "state", "models": {"chat": chat}}
    (folder / "w.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "warmslot", "bench", "--config", folder / "w.yaml", "--rounds", "1", *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"WARMSLOT_HOME": str(folder)})


def test_it_compares_both_servers_and_leaves_nothing_behind(tmp_path):
    result = bench(tmp_path, "--case", "restart", "--tokens", str(TOKENS), "--json", model=models.one_layer_model())
    assert result.returncode == 0, result.stderr
    ours, bare = json.loads(result.stdout)["results"]
    assert (ours["server"], bare["server"]) == ("warmslot", "llama-server")
    assert ours["evaluated_tokens"] < TOKENS / 4 < TOKENS < bare["evaluated_tokens"]
    assert ours["written_bytes"] > bare["written_bytes"] == 0
    assert ours["first_token_ratio"] == ours["first_token_seconds"]["median"] / bare["first_token_seconds"]["median"]
    assert [path.name for path in tmp_path.iterdir()] == ["w.yaml"]


def test_a_size_that_the_model_lacks_is_refused(tmp_path):
    result = bench(tmp_path, "--tokens", "100000")
    assert result.returncode == 1
    assert "the model has 8,192" in result.stderr


def test_an_unknown_case_gets_the_nearest(tmp_path):
    assert "agents" in bench(tmp_path, "--case", "agent").stderr
