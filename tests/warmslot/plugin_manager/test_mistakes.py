"""What a plugin's author gets wrong is named, at load or when the hook returns."""

from dataclasses import replace

import pytest

from warmslot.plugin import Plugin, Prompt, hook
from warmslot.plugin_manager.discovery import check_plugin, find_plugin, hooks_of
from warmslot.testing import Harness
from warmslot_plugins import BUILT_IN


def plugin_with(name, function):
    function.__name__ = name
    return type("Mine", (Plugin,), {name: hook(function)})


def yielding(self):
    yield


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("rewrite_request", lambda self, request: replace(request), "`rewrite_request` must return None, not Request"),
        ("prepare_body", lambda self, request: dict(request.body), "`prepare_body` must return None, not dict"),
        ("request_started", lambda self: False, "not bool. Make changes in place, and refuse with `RequestError`"),
        ("turn_ended", yielding, "`turn_ended` must return None, not generator"),
        ("rewrite_prompt", lambda self, prompt: prompt.text, "`rewrite_prompt` must return Prompt or None, not str"),
        ("watch_reply", lambda self: lambda delta: delta.content.upper(), "watcher .* Stop or None, not str"),
    ],
)
def test_a_result_that_would_be_ignored_is_an_error(name, function, message):
    with pytest.raises(TypeError, match=message):
        Harness(plugin_with(name, function)).chat("Hello")


def test_a_hook_may_hand_back_what_it_has_changed_in_place():
    assert Harness(plugin_with("rewrite_request", lambda self, request: request)).chat("Hi").reply.content == "OK"


def test_a_changed_opening_is_warned_of_once(caplog):
    harness = Harness(plugin_with("rewrite_prompt", lambda self, prompt: Prompt(prompt.history, "Sure")))
    assert "Sure" not in harness.chat("Hello").prompt.text
    assert caplog.text.count("`Mine` changes the opening in rewrite_prompt") == 1


def load(folder, body):
    header = "from typing import *\nfrom warmslot.plugin import *\nclass Mine(Plugin):\n"
    (folder / "mine.py").write_text(header + body)
    return find_plugin("mine", folder / "mine.py")[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (" def rewrite_request(self, request): ...", "`rewrite_request` has no `@hook`"),
        (
            " @hook\n def turn_ended(self): ...\nclass Mine(Mine):\n def turn_ended(self): super().turn_ended()",
            "`turn_ended` has no `@hook`",
        ),
        (" pass\n@hook\ndef turn_ended(turn): ...", "`turn_ended` is outside the plugin's class"),
        (" @hook\n def turn_ended(self, turn=None): ...", "`turn_ended` would not be given `turn`"),
        (" @hook\n def turn_ended(self, *, turn): ...", "`turn_ended` would not be given `turn`"),
        (" @hook\n def rewrite_request(self, request: dict): ...", "`rewrite_request` annotates `request` as dict"),
        (" @hook\n def rewrite_prompt(self, prompt: 'str'): ...", "annotates `prompt` as 'str', but is given Prompt"),
        (" @hook\n def model_started(self, model: ModelCard): ...", "annotates `model` as .*ModelCard"),
        (" @hook\n def turn_ended(self, turn: Model): ...", "annotates `turn` as .*Model, but is given Turn"),
        (" async def setup(self): ...", "`setup` must be a plain `def`"),
        (" settings = Settings", "`settings` is assigned a class"),
    ],
)
def test_code_that_would_not_run_as_it_reads_is_refused_at_load(tmp_path, body, message):
    with pytest.raises(LookupError, match=message):
        load(tmp_path, body)


@pytest.mark.parametrize(
    "body",
    [
        " def prioritize(self, words): ...\n @hook\n def turn_ended(self): [self.prioritize(x) for x in 'ab']",
        " @hook(specname='turn_ended')\n def count(self, turn: Any, model: object, extra=1): ...",
        " @hook\n def rewrite_request(self, request: Request | None, model: 'OnlyForTheChecker'): ...",
        " @hook\n def authenticate(self, headers: dict[str, str]): ...",
        " @hook\n def slot_granted(self, record: Optional[Record], tokens: float): ...",
    ],
)
def test_code_that_runs_as_it_reads_is_not(tmp_path, body):
    assert len(hooks_of(load(tmp_path, body))) == 1


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_ins_make_no_such_mistake(name):
    assert check_plugin(BUILT_IN[name]) is BUILT_IN[name]
