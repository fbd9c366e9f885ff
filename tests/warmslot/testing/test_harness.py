import pydantic
import pytest

from benchmarks.support.templates import assistant, user
from warmslot.plugin import Delta, Plugin, RequestError, hook
from warmslot.testing import Harness
from warmslot_plugins import BUILT_IN


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_runs_in_it_and_keeps_a_conversation_warm(name):
    harness = Harness(BUILT_IN[name])
    first = harness.chat("Hello", "Good day")
    second = harness.chat([user("Hello"), assistant("Good day"), user("More")])
    assert second.record.cached_tokens == first.record.prompt_tokens + 2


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
