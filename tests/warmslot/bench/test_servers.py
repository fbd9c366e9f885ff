import json
import sys

import pytest

from tests.support.encoders import write_bert
from warmslot.bench.servers import Proxy, Subject
from warmslot.config_loader import ConfigSource


@pytest.fixture
def config(tmp_path):
    write_bert(tmp_path / "a.gguf")
    settings = {
        "llama_server": sys.executable,
        "default_model": "quick",
        "cache": {"memory": "1GB", "shared": "team", "shared_secret": "a secret"},
        "models": {"chat": {"model": "a.gguf", "aliases": ["quick"]}},
    }
    path = tmp_path / "own.yaml"
    path.write_text(json.dumps(settings))
    return path


@pytest.mark.parametrize("name", [None, "quick", "chat"])
def test_an_alias_names_its_model(config, name):
    assert Subject.find(name, config).name == "chat"


def test_the_users_shared_cache_is_left_alone(config, tmp_path):
    proxy = Proxy(Subject.find("chat", config), [], tmp_path)
    cache = ConfigSource(proxy._write_config()).load().config.cache
    assert (cache.memory, cache.shared) == (1024**3, None)
