"""A user's plugin, loaded from a file."""

import json

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, user

HOUSE_RULES = """
import json
from pathlib import Path

from warmslot.plugin import Plugin, Prompt, RequestError, Settings, Stop, hook


class RulesSettings(Settings):
    log: str
    limit: int = 2


class HouseRules(Plugin):
    settings: RulesSettings

    def fail_if_asked(self, request, hook):
        if request.body.get("fail_in") == hook:
            raise ValueError("a secret")

    @hook
    def configure_launch(self, launch):
        launch.args += ["--top-k", "7"]

    @hook
    def choose_model(self, request):
        return request.headers.get("X-Route")

    @hook
    async def rewrite_request(self, request):
        self.fail_if_asked(request, "rewrite_request")
        if request.body.get("forbidden"):
            raise RequestError("Not here.", status=403)
        count = (self.storage.get(request.scope, "count") or 0) + 1
        self.storage.put(request.scope, "count", count)
        request.notes["count"] = count

    @hook
    def rewrite_prompt(self, request, prompt):
        return Prompt("river stone") if request.body.get("replace") else None

    @hook
    def score_slot(self, request, option):
        self.fail_if_asked(request, "score_slot")
        return -1000 * (option.slot == request.body.get("wanted_slot"))

    @hook
    def watch_reply(self, request):
        def watch(delta):
            self.fail_if_asked(request, "watch_reply")
            delta.content = delta.content.upper()
            return Stop("house_rules") if delta.generated >= self.settings.limit else None

        return watch

    @hook
    def turn_ended(self, turn):
        self.fail_if_asked(turn.request, "turn_ended")

    @hook
    def request_ended(self, record):
        with Path(self.settings.log).open("a") as log:
            print(json.dumps([record.id, record.status]), file=log)
"""
HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "house_rules.py").write_text(HOUSE_RULES)
    model = QUICK | {"model": models.one_layer_model()}
    settings = {
        "models": {"chat": model, "lenient": model | {"plugins": {"house_rules": {"limit": 5}}}},
        "plugins": {"house_rules": {"path": "./house_rules.py", "log": folder / "audit"}},
    }
    with Warmslot(folder, **settings) as endpoint:
        yield endpoint


def test_a_watcher_changes_and_ends_a_reply_with_each_models_settings(warmslot):
    for model, limit in (("chat", 2), ("lenient", 5)):
        answer = warmslot.chat(HELLO, model=model, grammar="root ::= [a-z]+", **ENDLESS)
        choice = answer["choices"][0]
        assert choice["message"]["content"].isupper()
        assert (choice["finish_reason"], answer["warmslot"]["stopped"]) == ("length", "house_rules")
        assert answer["usage"]["completion_tokens"] == answer["timings"]["predicted_n"] == limit
        assert answer["usage"]["prompt_tokens"] == answer["timings"]["cache_n"] + answer["timings"]["prompt_n"] > 20


def test_a_plugin_chooses_the_model_the_prompt_and_the_flags(warmslot):
    assert warmslot.chat(HELLO, {"X-Route": "lenient"}, model="chat")["model"] == "lenient"
    assert warmslot.chat(HELLO, replace=True)["usage"]["prompt_tokens"] == 6
    assert warmslot.ok("/completion", {"prompt": "a", "n_predict": 1})["generation_settings"]["top_k"] == 7


@pytest.mark.parametrize("slot", [0, 1])
def test_a_plugin_chooses_the_slot(warmslot, slot):
    warmslot.settle()
    assert warmslot.record(warmslot.chat(HELLO, wanted_slot=slot))["slot"] == slot


def test_a_plugin_keeps_state_and_hears_of_each_request(warmslot):
    first, second = warmslot.chat(HELLO), warmslot.chat(HELLO)
    assert second["warmslot"]["count"] == first["warmslot"]["count"] + 1
    line = json.dumps([second["id"].removeprefix("chatcmpl-"), 200])
    wait_for(lambda: line in (warmslot.config_path.parent / "audit").read_text(), "the audit line")


@pytest.mark.parametrize("hook", ["rewrite_request", "score_slot", "watch_reply"])
def test_a_plugin_that_raises_fails_that_request_alone_and_is_named(warmslot, hook):
    status, answer = warmslot.call("/v1/chat/completions", {"messages": HELLO, "fail_in": hook})
    assert status == 500
    assert f"`house_rules` failed in {hook}" in answer["error"]["message"]
    assert "secret" not in json.dumps(answer)
    assert warmslot.chat(HELLO)["choices"]
    warmslot.settle()


def test_a_failure_after_the_reply_is_only_logged(warmslot):
    assert warmslot.record(warmslot.chat(HELLO, fail_in="turn_ended"))["status"] == 200
    assert "`house_rules` failed in turn_ended" in warmslot.log


def test_a_plugin_refuses_a_request(warmslot):
    status, answer = warmslot.call("/v1/chat/completions", {"messages": HELLO, "forbidden": True, "stream": True})
    assert (status, answer["error"]["message"]) == (403, "Not here.")


def test_an_unknown_name_among_several_models_is_a_404_that_lists_them(warmslot):
    status, answer = warmslot.call("/v1/chat/completions", {"messages": HELLO, "model": "other"})
    assert status == 404
    assert "chat, lenient" in answer["error"]["message"]
