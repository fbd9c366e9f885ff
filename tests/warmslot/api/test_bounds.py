"""The bounds on a body's depth and values, and on the work of making its choices."""

import asyncio
import resource
import sys
import threading

import orjson
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.dialects import parsed
from warmslot import tasks
from warmslot.api import call, json_text
from warmslot.api.body import parse_json
from warmslot.api.dialects.openai import Chat, TextCompletion
from warmslot.api.responses import as_request_error
from warmslot.api.uploads import Upload
from warmslot.errors import RequestError
from warmslot.plugin import Plugin, hook
from warmslot.validation.choices import fan_out
from warmslot.validation.json_size import MAX_DEPTH, MAX_LARGE_VALUES, MAX_VALUES, JsonSize


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_a_body_may_be_as_deep_as_the_limit_and_no_deeper(opening, closing):
    def body(depth):
        return b'{"flat": [[1], {}], "deep": %b1%b}' % (opening * (depth - 1), closing * (depth - 1))

    assert "deep" in parse_json(body(MAX_DEPTH))
    with pytest.raises(RequestError, match="`deep` is nested"):
        parse_json(body(MAX_DEPTH + 1))


def test_an_object_that_the_server_would_take_seconds_to_parse_is_refused():
    assert parse_json(orjson.dumps({"many": [{"a": 1}] * 20_000}))
    with pytest.raises(RequestError, match="`wide` has an object"):
        parse_json(orjson.dumps({"wide": [dict.fromkeys(map(str, range(20_000)))]}))


def test_a_choice_among_no_tools_is_refused():
    body = {"messages": [{"role": "user", "content": "a"}], "tool_choice": {"allowed_tools": {"tools": []}}}
    with pytest.raises(RequestError, match="`tool_choice`"):
        parsed(Chat(), body)


def test_each_choice_of_each_prompt_has_its_own_body_seed_and_id():
    body = {"prompt": [[1, 2], "b"], "n": 2, "seed": 7, "logit_bias": [[3, 1]]}
    first, *others = requests = parsed(TextCompletion(), body, id="r").requests
    assert [(one.id, one.body["prompt"], one.body["seed"]) for one in requests] == [
        ("r", [1, 2], 7),
        ("r.1", [1, 2], 8),
        ("r.2", "b", 7),
        ("r.3", "b", 8),
    ]
    first.body["prompt"].clear()
    first.body["logit_bias"][0].clear()
    assert (others[0].body["prompt"], [one.body["logit_bias"] for one in others]) == ([1, 2], [[[3, 1]]] * 3)


@pytest.mark.parametrize("seed", [-7, -2, 0, 2**32 - 2, 2**63 - 1 - 2**32 + 2, 1e30])
def test_any_seed_gives_each_choice_its_own_repeatable_draw(seed):
    requests = parsed(TextCompletion(), {"prompt": "a", "n": 3, "seed": seed}).requests
    seeds = {one.body["seed"] for one in requests}
    assert len(seeds) == 3
    assert all(0 <= one < 2**32 - 1 for one in seeds)


async def test_a_large_chat_is_checked_off_the_event_loop_and_its_copies_are_counted(serve, monkeypatch):
    seen = []

    def spy(body, origin, **options):
        seen.append(threading.current_thread())
        return fan_out(body, origin, **options)

    class Scales(Plugin):
        @hook
        def request_started(self, request):
            seen.append(max(upload.held for upload in uploads))

    uploads, hold = set(), Upload.hold
    monkeypatch.setattr(call, "fan_out", spy)
    monkeypatch.setattr(Upload, "hold", lambda self, size: (uploads.add(self), hold(self, size)))
    warmslot = await serve(classes=[Scales])
    await warmslot.chat("a " * 200_000, n=4)
    assert seen[0] is not threading.main_thread()
    assert seen[1] > 4 * 400_000


def test_many_choices_of_a_very_long_chat_are_refused():
    def choices(n):
        messages = [{"role": "user", "content": "a"} for _ in range(10_000)]
        return parsed(Chat(), {"messages": messages, "n": n}).requests

    assert len(choices(4)) == 4
    with pytest.raises(RequestError, match="`n` is too high"):
        choices(64)


def test_many_choices_of_a_very_long_text_are_refused():
    with pytest.raises(RequestError, match="`n` is too high"):
        parsed(Chat(), {"messages": [{"role": "user", "content": "a" * 2**21}], "n": 64})


texts = st.text('a"\\,[{é', max_size=6)
values = st.recursive(
    st.integers(0, 99) | texts,
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(texts, inner, min_size=1, max_size=3),
    max_leaves=8,
)


def counts(value):
    if not isinstance(value, dict | list):
        return 1, int(isinstance(value, str))
    members, large = zip(*map(counts, value.values() if isinstance(value, dict) else value), strict=True)
    return 1 + sum(members), 1 + sum(large) + len(value) * isinstance(value, dict)


@given(values, st.integers(1, 9))
def test_values_are_counted_wherever_the_text_is_cut(value, step):
    size, text = JsonSize(), orjson.dumps(value)
    for start in range(0, len(text), step):
        size.add(text[start : start + step])
    assert (size.values, size.large_values) == counts(value)


@pytest.mark.parametrize("text", [b"1," * MAX_VALUES, b"[]," * (MAX_LARGE_VALUES + 1), b'"",' * (MAX_LARGE_VALUES + 1)])
def test_too_many_values_are_refused_unparsed_but_not_within_a_string(text):
    with pytest.raises(RequestError, match="too long"):
        JsonSize().add(b"[" + text)
    JsonSize().add(orjson.dumps([text.decode()]))


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_a_lack_of_memory_is_not_blamed_on_the_body(monkeypatch):
    monkeypatch.setattr(json_text, "MAX_WHOLE_BYTES", 2**30)
    data, before = orjson.dumps({"text": "a" * 2**25}), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26, before[1]))
    try:
        with pytest.raises(MemoryError) as caught:
            parse_json(data)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert as_request_error(caught.value).code == "out_of_memory"


async def test_tasks_that_are_ready_together_let_others_run_between_them(monkeypatch):
    monkeypatch.setattr(tasks, "SLICE_SECONDS", -1)
    order = []

    async def step(name):
        await tasks.give_way()
        order.append(name)
        asyncio.get_running_loop().call_soon(order.append, "other")

    await asyncio.gather(*map(step, "abc"))
    assert order == ["a", "other", "b", "other", "c", "other"]


def test_what_a_plugin_changes_in_one_choice_shows_in_no_other():
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "json_schema": {"type": "object"}}
    first, second = parsed(Chat(), body, notes={"repaired": {"early": ["body"]}}).requests
    first.pinned.append("A note")
    first.response_schemas.clear()
    first.report_repair("late", "messages[0]")
    first.report_not_enforced("json_schema")
    assert (second.pinned, len(second.response_schemas)) == ([], 1)
    assert second.notes == {"repaired": {"early": ["body"]}}
