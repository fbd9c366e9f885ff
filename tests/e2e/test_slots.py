"""Conversations stay warm when they outnumber the slots."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, evaluated, prose, reused, user

SYSTEM = prose("system", 600)


def without_snapshots():
    return {"mmproj": models.tiny_projector(), "llama_server": models.conda_server()}


def together(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


def handovers(warmslot):
    """A prefill is saved for others where they part from it, or at its end if they come too late for that."""
    events = warmslot.status()["events"]
    return events.get("resume_point", 0) + events.get("shared_prefill", 0)


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    with Warmslot(tmp_path_factory.mktemp("slots"), QUICK) as endpoint:
        yield endpoint


def test_a_crowd_on_one_system_prompt_evaluates_it_once_and_stays_warm(warmslot):
    crowd = [Conversation(f"crowd {number}", system=SYSTEM) for number in range(6)]
    openings = [conversation.ask(warmslot) for conversation in crowd]
    assert all(reused(answer) >= 600 for answer in openings[1:])
    assert all(conversation.is_warm(warmslot) for conversation in (*crowd, *reversed(crowd)))


def test_people_who_arrive_together_share_one_prefill_and_do_not_wait_for_each_others_replies(warmslot):
    system = prose("rush", 1500)
    before = handovers(warmslot)
    rush = [Conversation(f"rush {number}", 50, system) for number in range(4)]
    answers = together(lambda conversation: conversation.ask(warmslot, **ENDLESS | {"max_tokens": 40}), rush)
    assert sorted(reused(answer) >= 1500 for answer in answers) == [False, True, True, True]
    assert {answer["usage"]["completion_tokens"] for answer in answers} == {40}
    assert handovers(warmslot) > before


def test_cache_prompt_false_reuses_nothing(warmslot):
    conversation = Conversation("fresh")
    conversation.ask(warmslot)
    assert reused(conversation.ask(warmslot, cache_prompt=False)) == 0


def test_erasing_forgets_a_conversation_and_its_snapshots(warmslot):
    conversation = Conversation("erased", system=prose("erased", 100))
    conversation.ask(warmslot)
    for number in range(2):
        Conversation(f"filler {number}").ask(warmslot)
    assert conversation.is_warm(warmslot)
    assert len(warmslot.ok("/admin/erase", {})["erased"]) == 2
    assert reused(conversation.ask(warmslot)) < 10
    assert warmslot.call("/admin/erase", {"slot": 2})[0] == 400


def test_a_title_request_costs_nothing_even_with_one_slot(tmp_path):
    with Warmslot(tmp_path, QUICK | {"slots": 1}) as warmslot:
        main = Conversation("main", system=SYSTEM)
        main.ask(warmslot)
        for system in ("Write a title.", SYSTEM):
            warmslot.chat([{"role": "system", "content": system}, user("A title, please.")], {"x-session-id": "main"})
            assert main.is_warm(warmslot, headers={"x-session-id": "main"})


def test_keys_share_nothing(tmp_path):
    ann, bob = ({"Authorization": f"Bearer {key}"} for key in ("ann", "bob"))
    with Warmslot(tmp_path, QUICK | {"slots": 1}, api_keys=["ann", "bob"]) as warmslot:
        messages = [user(SYSTEM)]
        assert warmslot.call("/v1/chat/completions", {"messages": messages})[0] == 401
        warmslot.chat(messages, ann)
        # A refused request must not make the slot look as if it had changed hands.
        assert warmslot.call("/completion", {"prompt": [10**6]}, bob)[0] == 400
        assert reused(warmslot.chat(messages, bob)) == 0
        assert evaluated(warmslot.chat(messages, ann)) == 1


def test_replicas_share_a_prefix_and_the_load(tmp_path):
    with Warmslot(tmp_path, QUICK | {"replicas": 2}) as warmslot:
        team = [Conversation(f"team {number}", system=SYSTEM) for number in range(4)]
        assert all(reused(answer) >= 600 for answer in [one.ask(warmslot) for one in team][1:])
        answers = together(lambda one: one.ask(warmslot, **ENDLESS | {"max_tokens": 60}), team)
        assert {warmslot.record(answer)["replica"] for answer in answers} == {0, 1}
        assert all(reused(answer) >= 800 for answer in answers)


def test_a_full_pool_is_a_wait_and_loses_nothing(tmp_path):
    with Warmslot(tmp_path, {"shared_context": 2048, "args": "-t 1"}) as warmslot:
        people = [Conversation(f"pool {number}", 800) for number in range(4)]
        answers = together(lambda one: one.ask(warmslot, **ENDLESS | {"max_tokens": 50}), people)
        assert {answer["usage"]["completion_tokens"] for answer in answers} == {50}
        assert all(reused(one.ask(warmslot)) >= 800 for one in people)
        assert "pool_overflow" not in warmslot.status()["events"]


def test_a_growing_reply_makes_room_from_idle_slots(tmp_path):
    with Warmslot(tmp_path, {"shared_context": 1024, "args": "-t 1"}) as warmslot:
        idle = Conversation("idle", 500)
        idle.ask(warmslot)
        assert warmslot.ok("/completion", {"prompt": "Go", **ENDLESS, "max_tokens": 700})["tokens_predicted"] == 700
        assert idle.is_warm(warmslot)


@pytest.mark.parametrize(
    ("model", "snapshots"),
    [
        (lambda: {"model": models.sliding_window_model(), "llama_server": models.current_server()}, "checkpoints"),
        (lambda: {"model": models.recurrent_model(), "llama_server": models.conda_server()}, "extend-only"),
        (lambda: {"model": models.recurrent_model(), "llama_server": models.current_server()}, "checkpoints"),
        (lambda: {"mmproj": models.tiny_projector(), "llama_server": models.current_server()}, "full"),
        (without_snapshots, "none"),
        (lambda: without_snapshots() | {"context": None, "shared_context": 2048}, "none"),
    ],
    ids=["sliding-window", "recurrent-9222", "recurrent", "projector", "projector-9222", "projector-pool-9222"],
)
def test_every_kind_of_model_stays_warm(tmp_path, model, snapshots):
    # Random weights write stray bytes, which no client could send back.
    plain = {"grammar": 'root ::= "a"'}
    with Warmslot(tmp_path, QUICK | model()) as warmslot:
        assert warmslot.status()["snapshots"] == snapshots
        crowd = [Conversation(f"crowd {number}", 400, SYSTEM) for number in range(4)]
        for conversation in crowd:
            conversation.ask(warmslot, **plain)
        assert all(conversation.is_warm(warmslot, **plain) for conversation in (*crowd, *reversed(crowd)))
        warmslot.ok("/admin/erase", {})
        assert {slot["tokens"] for slot in warmslot.status()["servers"][0]["slots"]} == {0}
