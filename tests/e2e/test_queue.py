"""Waiting for a slot, and leaving before the end."""

import pytest

from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, Conversation, evaluated, hanging_request, prose, slot_states, user

CONTEXT = 8192


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    model = {"slots": 1, "context": CONTEXT, "args": "-t 1 -b 64 -ub 64"}
    with Warmslot(tmp_path_factory.mktemp("queue"), model, limits={"queue": 2}) as endpoint:
        yield endpoint


def newest_records(warmslot, count, after):
    def find():
        records = warmslot.ok("/admin/requests")["data"]
        return records[:count] if len(records) == after + count else None

    return wait_for(find, "the records")


@pytest.fixture
def earlier(warmslot):
    warmslot.record(warmslot.chat([user("Hello")]))
    return len(warmslot.ok("/admin/requests")["data"])


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_has_its_generation_cancelled(warmslot, earlier, stream):
    with hanging_request(warmslot, {"messages": [user("Go on.")], "stream": stream, **ENDLESS}):
        wait_for(lambda: slot_states(warmslot) == ["decode"], "generation")
    (record,) = newest_records(warmslot, 1, earlier)
    assert record["status"] == 499
    assert 0 < record["generated_tokens"] < CONTEXT / 4
    assert warmslot.chat([user("Next")])["usage"]["completion_tokens"] == 1


def test_a_client_that_leaves_the_queue_never_reaches_a_slot(warmslot, earlier):
    with hanging_request(warmslot, {"messages": [user("First")], **ENDLESS}):
        wait_for(lambda: slot_states(warmslot) == ["decode"], "generation")
        with hanging_request(warmslot, {"messages": [user("Second")], "stream": True}):
            wait_for(lambda: warmslot.status()["waiting"] == 1, "the queue")
        (second,) = newest_records(warmslot, 1, earlier)
        assert (second["status"], second["slot"]) == (499, None)
        assert slot_states(warmslot) == ["decode"]
    newest_records(warmslot, 2, earlier)


def test_a_retry_keeps_the_prefill_that_was_done(warmslot, earlier):
    messages = [user(prose("long", 5000))]
    with hanging_request(warmslot, {"messages": messages, "stream": True, "return_progress": True}) as connection:
        received = b""
        while b'"processed":640' not in received and received.count(b"prompt_progress") < 12:
            received += connection.recv(4096)
    assert 0 < evaluated(warmslot.chat(messages)) < 4500


def test_a_full_queue_is_a_429(warmslot, earlier):
    endless = {"messages": [user("Go on.")], **ENDLESS}
    with hanging_request(warmslot, endless), hanging_request(warmslot, endless), hanging_request(warmslot, endless):
        wait_for(lambda: warmslot.status()["waiting"] == 2, "the queue")
        with warmslot.open("/v1/chat/completions", {"messages": [user("Hi")], "stream": True}) as response:
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
    newest_records(warmslot, 4, earlier)


def test_a_clients_slot_id_is_ignored(warmslot):
    conversation = Conversation("pinned")
    conversation.ask(warmslot, id_slot=7)
    assert conversation.is_warm(warmslot, id_slot=-2)
