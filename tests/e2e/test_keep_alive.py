"""Long waits and slow readers, on a real server."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, hanging_request, slot_states, user

HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    model = {"model": models.one_layer_model(), "slots": 1, "context": 8192, "args": "--threads 1"}
    with Warmslot(tmp_path_factory.mktemp("waits"), model) as endpoint:
        yield endpoint


def test_a_queued_stream_gets_real_events_in_each_dialect(warmslot):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
        "/v1/responses": {"input": "Hello", "max_output_tokens": 1},
        "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    }
    (server,) = warmslot.servers()
    warmslot.settle()
    with contextlib.ExitStack() as open_streams, ThreadPoolExecutor() as pool:
        with hanging_request(warmslot, {"messages": HELLO, **ENDLESS}):
            wait_for(lambda: slot_states(warmslot) != ["idle"], "the slot to be taken")
            streams = [
                open_streams.enter_context(contextlib.closing(warmslot.events(*item))) for item in bodies.items()
            ]
            waiting = pool.map(lambda events: [next(events), next(events)], streams)
            wait_for(lambda: warmslot.status()["waiting"] == 3, "the requests to queue")
            # However fast the machine, the slot stays taken.
            server.suspend()
            try:
                chat, response, message = waiting
            finally:
                server.resume()
        assert [chunk["choices"][0]["delta"] for chunk in chat] == [{"role": "assistant", "content": None}, {}]
        assert [event["type"] for event in response] == ["response.created", "response.in_progress"]
        assert [event["type"] for event in message] == ["message_start", "ping"]
        chat, response, message = map(list, streams)
    assert chat[-1]["choices"][0]["finish_reason"] == "length"
    assert response[-1]["response"]["usage"]["output_tokens"] == 1
    assert message[-2]["usage"]["input_tokens"] + message[-2]["usage"]["cache_read_input_tokens"] > 0


def test_a_reader_that_stalls_holds_no_slot_and_loses_nothing(warmslot):
    body = {"messages": HELLO, **ENDLESS, "max_tokens": 60, "stream": True, "logprobs": True, "top_logprobs": 100}
    with hanging_request(warmslot, body) as connection:
        wait_for(lambda: warmslot.ok("/admin/requests")["data"][:1] and newest(warmslot) == 60, "the reply to end")
        assert warmslot.chat(HELLO)["usage"]["completion_tokens"] == 1
        with connection.makefile("rb") as stream:
            assert b"data: [DONE]\n" in iter(stream.readline, b"")


def newest(warmslot):
    return warmslot.ok("/admin/requests")["data"][0]["generated_tokens"]
