"""The last hook of every call."""

import asyncio
from types import SimpleNamespace

import pytest

from benchmarks.support.templates import user
from tests.support import four_apis
from tests.support.in_process import eventually
from warmslot.api import streaming
from warmslot.plugin import Plugin, RequestError, hook
from warmslot.testing import Harness

CHAT = "/v1/chat/completions"
KEY = {"Authorization": "Bearer secret-key"}


@pytest.fixture
def ended():
    return []


@pytest.fixture
def audit(ended):
    class Audit(Plugin):
        @hook
        async def request_started(self, request):
            if "X-Refuse" in request.headers:
                raise RequestError("No.", status=403)
            if "X-Ask" in request.headers:
                await self.chat(request, [user("Inner")])
            if "X-Hang" in request.headers:
                ended.append("hanging")
                await asyncio.Event().wait()

        @hook
        def call_ended(self, call, record, request, reply, error):
            ended.append(SimpleNamespace(call=call, record=record, request=request, reply=reply, error=error))

    return Audit


def test_it_has_the_request_and_the_reply_in_every_api(audit, ended):
    harness = Harness(audit)
    for api in four_apis.APIS:
        for stream in (False, True):
            four_apis.post(harness, api, four_apis.body_for(api, "Hi"), "Hello there", stream=stream)
            (one,) = ended
            assert (one.call.http.path, one.request.messages) == (four_apis.PATHS[api], [user("Hi")])
            assert (one.reply.content, one.record.status, one.error) == ("Hello there", 200, None)
            ended.clear()


def test_it_hears_once_of_a_call_that_is_refused_at_any_stage(audit, ended, caplog):
    harness = Harness(audit, models=["chat", "other"], config={"api_keys": [{"key": "secret-key", "name": "ann"}]})
    body = {"messages": [user("Hi")]}
    refused = KEY | {"X-Refuse": "1"}
    calls = [
        (CHAT, body, {}, 401),
        ("/nowhere", body, KEY, 404),
        (CHAT, body | {"model": "none"}, KEY, 404),
        (CHAT, b"{", KEY, 400),
        (CHAT, body, refused, 403),
        (CHAT, body | {"stream": True}, refused, 403),
        ("/apply-template", body, refused, 403),
    ]
    for path, sent, headers, status in calls:
        response = harness.post(path, sent, headers=headers)
        (one,) = ended
        assert (response.status, one.record.status, one.error.status, one.reply) == (status, status, status, None)
        assert (one.record.caller, one.request is not None) == ("ann" if headers else "", status == 403)
        assert one.record.id == response.headers["X-Request-Id"]
        ended.clear()
    assert "ERROR" not in caplog.text


def test_it_hears_of_each_choice_of_what_hooks_asked_and_of_a_call_with_no_request(audit, ended):
    harness = Harness(audit)
    harness.chat("Hi", n=2)
    harness.chat("Outer", headers={"X-Ask": "1"})
    harness.get("/health")
    asked = [one.request and one.request.messages[0]["content"] for one in ended]
    assert (asked, {(one.record.status, one.record.error) for one in ended}) == (
        ["Hi", "Hi", "Outer", "Inner", None],
        {(200, None)},
    )


async def test_it_hears_of_a_client_that_left_before_its_plugin_is_torn_down(serve, audit, ended):
    class Closing(audit):
        @hook
        def teardown(self):
            ended.append("closed")

    proxy = await serve({"preload": False}, [Closing])
    chat = proxy.send("Hi", headers={"X-Hang": "1"})
    await eventually(lambda: ended)
    await proxy.reload(plugins={})
    chat.cancel()
    await eventually(lambda: ended.count("closed") == 2)
    assert [one.record.status for one in ended[:-1] if isinstance(one, SimpleNamespace)] == [499]


async def test_it_is_given_the_error_of_a_stream_that_a_shutdown_ended(serve, audit, ended, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    proxy = await serve({"preload": False}, [audit], limits={"drain_seconds": 0.05})
    body = {"messages": [user("Hi")], "stream": True}
    async with proxy.client.post(CHAT, json=body, headers={"X-Hang": "1"}) as response:
        await proxy.engine.drain()
        await response.read()
    await eventually(lambda: len(ended) == 2)
    assert (response.status, ended[1].record.status, ended[1].error.status) == (200, 503, 503)
