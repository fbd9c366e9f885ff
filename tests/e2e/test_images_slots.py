"""Pictures stay encoded, and are counted, on a projector whose tokens depend on a picture's shape."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.pictures import noise, showing
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import ENDLESS, QUICK, evaluated, prose, reused, user

CHAT = "/v1/chat/completions"
PLAIN = {"grammar": 'root ::= "a"'}
SAID = {"role": "assistant", "content": "a"}
PICTURE_TOKENS = 100
"""A square picture takes more than this, and the words around it far fewer."""


def seeing(**keys):
    return QUICK | {"mmproj": models.tiling_projector()} | keys


@pytest.fixture(scope="module", params=[models.llama_server, models.conda_server], ids=["tested", "no-snapshots"])
def warmslot(tmp_path_factory, request):
    with Warmslot(tmp_path_factory.mktemp("album"), seeing(replicas=2, llama_server=request.param())) as warmslot:
        yield warmslot


def encodes(warmslot, picture, question):
    return evaluated(warmslot.chat([showing(noise(picture), question)], **PLAIN)) > PICTURE_TOKENS


@pytest.mark.parametrize("count", [4, 7], ids=["in-the-slots", "evicted"])
def test_each_picture_is_encoded_once_in_whatever_order_it_is_asked_about(warmslot, count):
    asked = [(f"{count} {picture}", f"Question {number}?") for picture in range(count) for number in range(3)]
    random.Random(0).shuffle(asked)
    encoded = [picture for picture, question in asked if encodes(warmslot, picture, question)]
    assert len(encoded) == len(set(encoded)) == count


def test_questions_asked_together_share_one_encoding(warmslot):
    with ThreadPoolExecutor(8) as pool:
        asked = [(f"together {number % 2}", f"Question {number}?") for number in range(8)]
        assert sum(pool.map(lambda pair: encodes(warmslot, *pair), asked)) == 2


def test_long_answers_about_one_picture_share_its_encoding_too(warmslot):
    def ask(number):
        return warmslot.chat([showing(noise("long answers"), f"Question {number}?")], **ENDLESS | {"max_tokens": 30})

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, range(4)))
    # Without snapshots the encoding is in one slot only, and a second may be worth less than the wait.
    if warmslot.status()["snapshots"] == "full":
        assert sum(evaluated(answer) > PICTURE_TOKENS for answer in answers) == 1
    assert {answer["usage"]["completion_tokens"] for answer in answers} == {30}


def test_pictures_that_came_together_under_the_same_words_are_found_again(warmslot):
    names = [f"rush {number}" for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: encodes(warmslot, name, "Describe it."), names))
    warmslot.settle()
    assert not any(encodes(warmslot, name, "What colour?") for name in names)


def test_a_new_question_finds_the_picture_behind_a_long_exchange(warmslot):
    warmslot.chat([showing(noise("long"), prose(1, 600))], **PLAIN)
    assert not encodes(warmslot, "long", "Another question?")


def test_a_conversation_stays_warm_as_pictures_join_it(warmslot):
    messages, before = [], 0
    for message in (user(prose(2, 300)), showing("See", noise("x")), user("Well?"), showing(noise("y"), noise("x"))):
        answer = warmslot.chat(messages := [*messages, message], **PLAIN)
        assert reused(answer) >= before
        messages, before = [*messages, SAID], answer["usage"]["prompt_tokens"]


def test_pictures_count_towards_the_context_at_their_real_cost(tmp_path):
    def asking(seed, words):
        return {"messages": [showing(noise(seed), noise(seed + 1), prose(0, words))], "max_tokens": 1} | PLAIN

    # The server has twice this, so only Warmslot's own count can refuse.
    with Warmslot(tmp_path, seeing(context=1024, shared_context=2048)) as warmslot:
        spare = 1023 - warmslot.ok(CHAT, asking(0, 10))["usage"]["prompt_tokens"]
        status, answer = warmslot.call(CHAT, asking(2, 10 + spare + 1))
        assert (status, answer["error"]["code"], answer["error"]["n_prompt_tokens"]) == (
            400,
            "context_length_exceeded",
            1024,
        )
        assert warmslot.ok(CHAT, asking(4, 10 + spare))["usage"]["prompt_tokens"] == 1023

        # A strip is guessed to cost what a square does, and must not be refused on that guess.
        strips = showing(noise(6, (192, 8)), noise(7, (192, 8)), prose(0, spare + 50))
        assert warmslot.chat([strips], **PLAIN)["usage"]["prompt_tokens"] < 1023


def test_old_pictures_are_trimmed_in_time_and_the_others_encoded_in_the_pause_one_by_one(tmp_path):
    with Warmslot(tmp_path, seeing(context=850), plugins={"overflow": {"policy": "trim"}}) as warmslot:
        messages = []
        for turn in range(6):
            answer = warmslot.chat(messages := [*messages, showing(noise(turn), "And this?")], **PLAIN)
            messages.append(SAID)
            warmslot.settle()
            assert evaluated(answer) < 2 * PICTURE_TOKENS
        assert answer["warmslot"]["trimmed_messages"]
        assert warmslot.status()["events"]["idle_slice"] >= 2
