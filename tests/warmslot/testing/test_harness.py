import base64
import json
import operator
import subprocess
import sys

import pydantic
import pytest

from benchmarks.support.templates import assistant, path_of, user
from tests.support.four_apis import APIS, PATHS, body_for
from warmslot.errors import SetupError
from warmslot.plugin import Caller, Delta, ModelCard, Plugin, RequestError, hook, rewrite_text
from warmslot.testing import Harness
from warmslot_plugins import BUILT_IN


class Mask(Plugin):
    """It misses files, whose text is not there yet."""

    @hook
    def read_files(self, request):
        rewrite_text(request, lambda text: text.replace("ann@example.org", "[address]"))


def test_a_conversation_stays_warm():
    harness = Harness(Plugin)
    first = harness.chat("Hello", "Good day")
    second = harness.chat([user("Hello"), assistant("Good day"), user("More")])
    assert second.record.cached_tokens == first.record.prompt_tokens + 2


def test_a_leak_through_a_built_in_shows():
    data = base64.b64encode(b"Write to ann@example.org").decode()
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": f"data:text/plain;base64,{data}"}}
    harness = Harness(Mask)
    harness.chat("I am ann@example.org")
    assert "ann@example.org" not in json.dumps(harness.sent)
    assert "Write to ann@example.org" in harness.chat([user([file])]).prompt.text
    assert "ann@example.org" in json.dumps(harness.sent)


@pytest.mark.parametrize("api", APIS)
def test_each_api_answers_whole_and_streamed(api):
    harness = Harness(Mask)
    body = body_for(api, "I am ann@example.org") | {"model": "chat"}
    whole, streamed = (harness.post(PATHS[api], body | {"stream": stream}, "One two") for stream in (False, True))
    assert "One two" in json.dumps(whole.json)
    assert sum('" two"' in json.dumps(event) for event in streamed.events) == 1
    assert ["I am [address]" in one.outcomes[0].prompt.text for one in (whole, streamed)] == [True, True]


def test_texts_that_share_words_are_near_and_rank_first():
    cards = [ModelCard(name=kind, outputs=(kind,)) for kind in ("embeddings", "rerank")]
    harness = Harness(Plugin, models=["chat", *cards], config={"max_loaded_models": 1})
    texts = ["the tide", "a red apple", "the tide is high"]
    data = harness.post("/v1/embeddings", {"model": "embeddings", "input": texts}).json["data"]
    nearness = [sum(map(operator.mul, data[0]["embedding"], one["embedding"])) for one in data]
    assert nearness == pytest.approx([1, 0, 0.5**0.5])
    ranked = harness.post("/v1/rerank", {"model": "rerank", "query": texts[0], "documents": texts[1:]})
    assert [result["index"] for result in ranked.json["results"]] == [1, 0]
    assert harness.post("/v1/embeddings", {"model": "chat", "input": "a"}).status == 501
    with pytest.raises(RequestError):
        harness.chat("Hello", model="embeddings")


def test_a_template_is_rendered_and_shows_how_a_reply_is_spelled():
    first = Harness(Plugin, template=path_of("forgetful")).chat("Plan", [Delta(reasoning="Hm"), Delta("Walk.")])
    assert first.prompt.text == "<|user|>\nPlan<|end|>\n<|assistant|>\n"
    assert first.reply.raw == "<think>\nHm\n</think>\n\nWalk."


def test_a_template_is_sandboxed_and_its_mistakes_are_named():
    with pytest.raises(RequestError, match="unsafe"):
        Harness(Plugin, template="{{ messages.__class__.__mro__ }}").chat("Hello")
    with pytest.raises(SetupError, match="does not compile"):
        Harness(Plugin, template="{% for %}")
    with pytest.raises(ValueError, match="neither"):
        Harness(Plugin, template="qwen3.jinja")


def test_a_reply_may_depend_on_the_prompt_and_ends_at_a_stop_string():
    assert Harness(Plugin).complete("one two three", str.upper, stop=[" THREE"]).reply.content == "ONE TWO"


def test_post_authenticates_and_chat_needs_no_key():
    class Gate(Plugin):
        @hook
        def authenticate(self, headers):
            return Caller(name=headers["X-User"]) if "X-User" in headers else None

    harness = Harness(Gate)
    assert harness.post("/v1/chat/completions", {"messages": [user("Hi")]}).status == 401
    assert harness.chat("Hi", headers={"X-User": "ann"}).record.caller == "ann"
    assert harness.chat("Hi", scope="bob").request.scope == "bob"
    with pytest.raises(RequestError, match="temperature"):
        harness.chat("Hi", temperature="hot")


def test_storage_outlasts_closing_and_with_a_state_folder_a_restart(tmp_path):
    class Keeper(Plugin):
        @hook
        def teardown(self):
            self.storage.put("", "closed", True)

    harness = Harness(Keeper)
    harness.close()
    assert harness.plugin.storage.get("", "closed")
    Harness(Keeper, config={"state_dir": tmp_path}).close()
    assert Harness(Keeper, config={"state_dir": tmp_path}).plugin.storage.get("", "closed")


def test_a_harness_that_is_never_closed_leaves_no_warning_and_no_file(tmp_path):
    code = "from warmslot.plugin import *; from warmslot.testing import *; [Harness(Plugin).chat(x) for x in 'ab']"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], env={"TMPDIR": tmp_path}, capture_output=True)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, b"", [])


def test_a_plugins_own_exception_reaches_the_test():
    class Broken(Plugin):
        @hook
        def turn_ended(self):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        Harness(Broken).chat("Hello")


def test_mistakes_are_found_as_warmslot_would_find_them():
    class Misspelt(Plugin):
        @hook
        def rewrite_requests(self, request): ...

    with pytest.raises(TypeError, match="Did you mean `rewrite_request`"):
        Harness(Misspelt)
    with pytest.raises(pydantic.ValidationError, match="Did you mean `policy`"):
        Harness(BUILT_IN["overflow"], {"polcy": "trim"})


def test_a_refusal_is_raised_and_recorded():
    class Refuser(Plugin):
        @hook
        def rewrite_request(self):
            raise RequestError("No.", status=403)

        @hook
        def request_ended(self, record):
            self.status = record.status

    harness = Harness(Refuser)
    with pytest.raises(RequestError):
        harness.chat("Hello")
    assert harness.plugin.status == 403


def test_deltas_make_reasoning_and_calls():
    call = {"index": 0, "id": "a", "function": {"name": "save", "arguments": "{}"}}
    reply = Harness(Plugin).chat("Hello", [Delta(reasoning="Hm"), Delta(tool_calls=[call])]).reply
    assert (reply.reasoning, reply.tool_calls[0]["function"]["name"], reply.finish_reason) == (
        "Hm",
        "save",
        "tool_calls",
    )


def appending(letter, **options):
    class Appender(Plugin):
        @hook(**options)
        async def rewrite_request(self, request):
            request.messages[0]["content"] += letter

    return Appender


async def test_several_plugins_run_in_order_as_pluggys_options_amend_it_in_an_async_test_too():
    plugins = [appending("d", trylast=True), appending("b"), appending("c"), appending("a", tryfirst=True)]
    harness = Harness([*plugins, (BUILT_IN["parameters"], {"set": {"max_tokens": 1}})])
    outcome = harness.chat("", "One two")
    assert (outcome.request.messages[0]["content"], outcome.reply.content, len(harness.plugins)) == ("abcd", "One", 5)


def test_an_optional_hook_of_a_later_release_is_passed_over():
    class Early(Plugin):
        @hook(optionalhook=True)
        def not_invented_yet(self, anything): ...

    assert Harness(Early).chat("Hello").reply.content == "OK"


@pytest.mark.parametrize("option", ["wrapper", "hookwrapper"])
def test_a_wrapper_is_refused(option):
    class Wrapper(Plugin):
        @hook(**{option: True})
        def rewrite_request(self):
            yield

    with pytest.raises(TypeError, match="is a wrapper"):
        Harness(Wrapper)
