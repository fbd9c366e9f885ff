"""Background keys on a real server: a person gets a slot at once, and the batch's replies arrive whole."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, prose, reused, slot_states, user

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": prose("rules", 200)}
KEYS = [
    {"key": "web", "name": "web", "user_header": "X-User", "admin": True},
    {"key": "night", "name": "night", "background": True},
]
NIGHT = {"Authorization": "Bearer night"}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    (folder / "rules.txt").write_text(SYSTEM["content"])
    model = {"slots": 2, "context": 8192, "args": "-t 1", "shared_prompts": ["rules.txt"]}
    with Warmslot(folder, model, key="web", api_keys=KEYS) as warmslot:
        wait_for(lambda: warmslot.status()["events"].get("save"), "the shared prompt")
        yield warmslot


def reply(endpoint, name, **fields):
    """It runs until its response is closed."""
    return endpoint.open(CHAT, {"messages": [user(prose(name, 30))], **ENDLESS, "stream": True, **fields}, NIGHT)


def pauses(warmslot):
    return warmslot.status()["events"].get("pause", 0)


def test_people_share_a_shared_prompt_and_nothing_else(team):
    messages = [SYSTEM, user(prose("question", 100))]
    ann, bob, again = (reused(team.chat(messages, {"X-User": name})) for name in ("ann", "bob", "ann"))
    assert 200 <= bob == ann < 220 < 300 < again


def test_one_reply_is_paused_for_a_person_and_arrives_whole(team):
    def has_met_a_person():
        """So fast a model may end its replies before the person has asked."""
        before = pauses(team)
        with ThreadPoolExecutor() as pool:
            batch = [pool.submit(team.chat, [user(name)], NIGHT, **ENDLESS | {"max_tokens": 200}) for name in "ab"]
            wait_for(lambda: slot_states(team) == ["decode"] * 2 or any(one.done() for one in batch), "the batch")
            team.chat([user("Hi")], {"X-User": "ann"})
        for answer in (one.result() for one in batch):
            assert (
                answer["usage"]["completion_tokens"] == len(answer["choices"][0]["message"]["content"].split()) == 200
            )
        assert pauses(team) <= before + 1
        return pauses(team) > before

    wait_for(has_met_a_person, "a pause")


def test_replies_that_cannot_be_paused_leave_the_last_slot(team):
    team.settle()
    before = pauses(team)
    with ThreadPoolExecutor() as pool, reply(team, "a", seed=1) as first:
        second = pool.submit(reply, team, "b", seed=2)
        wait_for(lambda: team.status()["waiting"], "the second reply to queue")
        team.chat([user("Hi")])
        assert (team.status()["waiting"], pauses(team)) == (1, before)
        first.close()
        second.result().close()


def test_a_worker_pauses_the_replies_of_its_router_s_background_key(team, tmp_path):
    team.settle()
    before = pauses(team)
    far = {"chat": {"urls": [team.url], "api_key": "web"}}
    with Warmslot(tmp_path, models=far, key="web", api_keys=KEYS) as router, reply(router, "a"), reply(router, "b"):
        wait_for(lambda: slot_states(team) == ["decode"] * 2, "the batch")
        router.chat([user("Hi")])
        assert pauses(team) == before + 1


@pytest.mark.slow
def test_a_batch_gives_up_its_model_for_a_person_s_and_goes_on_afterwards(tmp_path):
    one = QUICK | {"model": models.one_layer_model()}
    keys = {"key": "web", "api_keys": KEYS}
    with (
        Warmslot(tmp_path, models={"batch": one, "chat": one}, max_loaded_models=1, **keys) as warmslot,
        ThreadPoolExecutor() as pool,
    ):
        fields = ENDLESS | {"model": "batch", "max_tokens": 400}
        batch = [pool.submit(warmslot.chat, [user(name)], NIGHT, **fields) for name in "abc"]
        wait_for(lambda: slot_states(warmslot, "batch") == ["decode"] * 2, "the batch")
        for _ in range(3):
            warmslot.chat([user("Hi")], model="chat")
            assert (warmslot.loaded(), any(one.done() for one in batch)) == (["chat"], False)
        answers = [one.result() for one in batch]
        for answer in answers:
            words = answer["choices"][0]["message"]["content"].split()
            assert answer["usage"]["completion_tokens"] == len(words) == 400
        assert sorted(warmslot.record(answer)["pauses"] for answer in answers) == [0, 1, 1]
        assert warmslot.log.count("chat is unloaded") == 1
