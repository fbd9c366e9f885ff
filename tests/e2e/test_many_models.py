"""Loading on demand, swapping and unloading."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.support import models
from benchmarks.support.forcing import scripted_file
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, user
from benchmarks.support.templates import path_of

HELLO = [user("Hello")]


def several(**own):
    return {name: QUICK | {"model": models.one_layer_model()} | keys for name, keys in own.items()}


def test_models_load_when_asked_for_and_end_when_idle(tmp_path):
    configured = several(a={}, b={"unload_after": "0.3s"}, c={"preload": True}, d={"args": "--no-such-flag"})
    with Warmslot(tmp_path, models=configured) as warmslot:
        assert warmslot.loaded() == ["a", "c"]
        conversation = Conversation("idle")
        assert conversation.ask(warmslot, model="b")["model"] == "b"
        wait_for(lambda: len(warmslot.servers()) == 2, "the idle server's end")
        wait_for(lambda: list(warmslot.state.glob("snapshots/v1/*.json")), "its snapshot to reach the disk")
        assert conversation.is_warm(warmslot, model="b")

        status, answer = warmslot.call("/v1/chat/completions", {"model": "d", "messages": HELLO})
        assert (status, answer["error"]["code"]) == (503, "model_unavailable")
        assert "--no-such-flag" in answer["error"]["message"]
        assert warmslot.chat(HELLO, model="a")["choices"]


def test_conversations_are_warm_after_every_swap_and_a_pinned_model_stays(tmp_path):
    with Warmslot(tmp_path, models=several(a={}, b={}, pin={"pinned": True}), max_loaded_models=2) as warmslot:
        conversations = {name: Conversation(name) for name in "ab"}
        for name, conversation in conversations.items():
            conversation.ask(warmslot, model=name)
        for name in "abab":
            assert conversations[name].is_warm(warmslot, model=name)
            assert (warmslot.loaded(), len(warmslot.servers())) == ([name, "pin"], 2)
        assert warmslot.status("pin")["events"]["load"] == 1


def test_a_file_that_is_replaced_between_loads_is_read_afresh(tmp_path):
    path = scripted_file(tmp_path, "steady")
    with Warmslot(tmp_path, {"model": path, "slots": 1, "context": 512}) as warmslot:
        templates = []
        for name in ("steady", "strict"):
            warmslot.ok("/admin/unload", {})
            scripted_file(tmp_path, name).replace(path)
            templates.append(warmslot.ok("/props")["chat_template"])
    assert templates == [path_of(name).read_text() for name in ("steady", "strict")]


def test_a_memory_budget_decides_how_many_stay(tmp_path):
    configured = several(a={}, b={}, large={"memory": "190MB"})
    with Warmslot(tmp_path, models=configured, memory_budget="200MB") as warmslot:
        seen = [(warmslot.chat(HELLO, model=name), warmslot.loaded())[1] for name in ("b", "large", "a")]
    assert seen == [["a", "b"], ["large"], ["a"]]


def test_a_swap_waits_for_the_running_reply(tmp_path):
    with Warmslot(tmp_path, models=several(a={}, b={}), max_loaded_models=1) as warmslot:
        stream = warmslot.events("/completion", {"model": "a", "prompt": "Go", **ENDLESS, "max_tokens": 700})
        next(stream)
        answer = warmslot.chat(HELLO, model="b")
        assert list(stream)[-1]["tokens_predicted"] == 700
        warmslot.record(answer)
        assert [record["model"] for record in warmslot.ok("/admin/requests")["data"]] == ["b", "a"]


def test_alternating_traffic_is_served_in_turns(tmp_path):
    with Warmslot(tmp_path, models=several(a={}, b={}), max_loaded_models=1) as warmslot:

        def client(name):
            return [warmslot.chat(HELLO, model=name)["model"] for _ in range(40)]

        with ThreadPoolExecutor() as pool:
            assert list(pool.map(client, "abab")) == [[name] * 40 for name in "abab"]
        assert sum(warmslot.status(name)["events"]["load"] for name in "ab") <= 10
