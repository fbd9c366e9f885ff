"""What a plugin's author gets wrong is named, at load or when the hook returns."""

from dataclasses import replace

import pytest

from warmslot.plugin import Plugin, Prompt, hook
from warmslot.testing import Harness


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
