import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    config = tmp_path_factory.mktemp("schema") / "w.yaml"
    plugins = {"mask": {"path": str(ROOT / "examples/mask.py")}}
    config.write_text(yaml.safe_dump({"models": {"a": {"model": "hf:a/b"}}, "plugins": plugins}))
    printed = json.loads(subprocess.check_output([sys.executable, "-m", "warmslot", "schema", "--config", config]))
    jsonschema.Draft202012Validator.check_schema(printed)
    return printed


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_is_valid(schema, path):
    assert not list(jsonschema.Draft202012Validator(schema).iter_errors(yaml.safe_load(path.read_text())))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("slots: '${SLOTS}', unload_after: 5m, args: -t 2, plugins: {affinity: false, mine: {path: a.py}}", True),
        ("plugins: {mask: {secret: x, path: a.py}, overflow: {policy: trim}}", True),
        ("slot: 2", False),
        ("slots: many", False),
        ("plugins: {overflow: {policy: drop}}", False),
        ("plugins: {mask: {secrte: x}}", False),
    ],
)
def test_it_knows_the_plugins_too(schema, text, is_valid):
    config = yaml.safe_load(f"models: {{a: {{model: a.gguf, {text}}}}}")
    assert jsonschema.Draft202012Validator(schema).is_valid(config) == is_valid


def test_keys_are_described(schema):
    assert "Tokens for one conversation" in schema["$defs"]["ModelConfig"]["properties"]["context"]["description"]
    assert "take out" in schema["$defs"]["ParametersSettings"]["properties"]["strip"]["description"]  # Inherited.
