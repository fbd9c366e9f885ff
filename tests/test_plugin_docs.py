"""The plugin manual and the example plugins, run as a reader would run them."""

import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.support import models
from benchmarks.support.forcing import witness
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import QUICK, user
from examples.by_length import ByLength
from warmslot.plugin import Hooks, Plugin
from warmslot.testing import Harness

TOOLS = [{"type": "function", "function": {"name": "save"}}]
ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/plugins.md").read_text()
HOOKS = [name for name in vars(Hooks) if not name.startswith("_")]


def blocks(heading):
    section = re.split(r"\n##+ ", MANUAL.partition(f"# {heading}\n")[2])[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def example(hook, **options):
    namespace = {"__name__": "example"}
    exec(blocks("Hooks")[0] + blocks(f"`{hook}`")[0], namespace)
    (plugin,) = (one for one in namespace.values() if isinstance(one, type) and Plugin in one.__bases__)
    assert hasattr(plugin, hook)
    return Harness(plugin, **options)


def run(*args, **options):
    result = subprocess.run([sys.executable, "-m", *map(str, args)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_hook_has_a_section_in_order():
    assert re.findall(r"^### `(\w+)`", MANUAL, re.MULTILINE) == HOOKS


@pytest.mark.parametrize("hook", [hook for hook in HOOKS if blocks(f"`{hook}`")])
def test_each_sections_example_survives_both_kinds_of_request(hook):
    assert example(hook).chat("Hi").reply.content == example(hook).complete("Hi").reply.content == "OK"


def test_the_examples_do_what_they_say(caplog):
    with caplog.at_level(logging.WARNING):
        example("model_started")
    assert "chat adds 8 tokens" in caplog.text
    assert example("configure_launch").launch.args == ["--cpu-strict", "1"]
    assert example("choose_model", models=["chat", "coder"]).chat("Hi", tools=TOOLS).request.model == "coder"
    endless = " ".join(f"w{n}x{n**3}" for n in range(1001))
    assert example("rewrite_request").chat("Hi", endless).request.notes == {"stopped": "house_limit"}
    assert "helpful" not in example("rewrite_prompt").chat("You are a helpful AI assistant.").prompt.text
    assert example("answer_request").chat("/ping").reply.content == "Pong"
    assert example("score_slot").score(replica=1) == 0.5
    cut = example("watch_reply").chat("Hi", "One line\nand more")
    assert (cut.reply.content, cut.reply.finish_reason, cut.request.notes) == (
        "One line",
        "length",
        {"stopped": "one_line"},
    )
    counter = example("turn_ended")
    counter.chat("Hi", "Three words here", scope="ann")
    assert [counter.plugin.storage.get(scope, "tokens") for scope in ("ann", "")] == [3, None]
    assert example("plan_prefill").complete("Q:", " A").prefill == "Q: A\nQuestion:"


def test_the_tutorial_works_from_start_to_end(tmp_path):
    for name, text in zip(("house_rules.py", "test_house_rules.py", "warmslot.yaml"), blocks("Tutorial"), strict=True):
        (tmp_path / name).write_text(text)
    assert "2 passed" in run("pytest", "-q", cwd=tmp_path)
    listing = run("warmslot", "plugins", "--config", "warmslot.yaml", cwd=tmp_path)
    assert re.search(r'1\. house_rules .*\n +hooks: rewrite_request\n +rule: "Answer in French."', listing)

    plugins = yaml.safe_load(blocks("Tutorial")[2])["plugins"] | witness(tmp_path)
    with Warmslot(tmp_path, QUICK, plugins=plugins) as warmslot:
        assert "Answer in French." in warmslot.chat([user("Hello")])["warmslot"]["prompt"]
        assert warmslot.call("/v1/chat/completions", {"messages": [user("Pineapple?")]})[0] == 403


def test_long_conversations_are_routed():
    harness = Harness(ByLength, {"long_model": "large", "characters": 10}, models=["chat", "large"])
    assert [harness.chat(text).request.model for text in ("Short", "Rather longer")] == ["chat", "large"]


def test_the_example_package_installs_and_all_three_run_together(tmp_path):
    run("hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT / "examples/warmslot-audit")
    run("zipfile", "-e", next(tmp_path.glob("*.whl")), tmp_path / "site")
    chat = QUICK | {"model": models.one_layer_model()}
    by_length = {"path": ROOT / "examples/by_length.py", "long_model": "large", "characters": 30}
    with Warmslot(
        tmp_path,
        env={"PYTHONPATH": str(tmp_path / "site")},
        models={"chat": chat | {"plugins": {"by_length": by_length}}, "large": chat},
        plugins={"audit": {"file": "audit.jsonl"}, "mask": {"path": ROOT / "examples/mask.py"}} | witness(tmp_path),
    ) as warmslot:
        answer = warmslot.chat([user("Please write a letter to ann@example.org")])
        wait_for((tmp_path / "audit.jsonl").exists, "the audit log")
        warmslot.call("/nowhere", {})
    assert re.search(r"letter to \S+@masked.invalid", answer["warmslot"]["prompt"])
    answered, refused = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    assert answered["model"] == answer["model"] == "large"
    assert (refused["path"], refused["status"]) == ("/nowhere", 404)
