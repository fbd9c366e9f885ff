"""Conversations that outgrow their context."""

import pytest

from benchmarks.support import models
from benchmarks.support.forcing import witness
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import ENDLESS, QUICK, TURN_MARKUP, Conversation, evaluated, prose, user
from benchmarks.support.templates import assistant, call, path_of, result, system

CONTEXT = 1024


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overflow")
    model = QUICK | {"model": models.one_layer_model(), "context": CONTEXT}
    trim = {"plugins": {"overflow": {"policy": "trim"}}}
    configured = {
        "error": model,
        "trim": model | trim,
        "agent": model | trim | {"args": ["-t", 1, "--chat-template-file", path_of("forgetful")]},
        "share": model | {"context": 128, "shared_context": 1024},
    }
    with Warmslot(folder, models=configured, plugins=witness(folder)) as endpoint:
        yield endpoint


@pytest.mark.parametrize("words", [CONTEXT, 1_000_000])
def test_by_default_it_is_a_400_that_agents_recognise(warmslot, words):
    body = {"model": "error", "messages": [user("river " * words)], "stream": True}
    status, answer = warmslot.call("/v1/chat/completions", body)
    error = answer["error"]
    assert (status, error["code"], error["n_ctx"]) == (400, "context_length_exceeded", CONTEXT)
    assert error["n_prompt_tokens"] == pytest.approx(words, rel=0.05)
    for wording in ("maximum context length", "exceeds the available context size", "prompt is too long"):
        assert wording in error["message"]
    assert f"{CONTEXT} tokens" in error["message"]
    assert f"{error['n_prompt_tokens']} tokens" in error["message"]


def test_the_longest_prompt_that_fits_is_taken(warmslot):
    body = {"model": "error", "n_predict": 1}
    assert warmslot.call("/completion", body | {"prompt": prose(0, CONTEXT - 1)})[0] == 200
    assert warmslot.call("/completion", body | {"prompt": prose(0, CONTEXT)})[0] == 400
    assert warmslot.call("/completion", body | {"prompt": [504] * CONTEXT})[0] == 400


def test_a_long_text_of_few_tokens_is_taken(warmslot):
    rules = f"{'-' * 64} " * (CONTEXT * 5 // 8)
    assert warmslot.chat([user(rules)], model="error")["usage"]["prompt_tokens"] < CONTEXT


def test_a_conversations_share_of_a_pool_holds_for_its_prompt_and_its_reply(warmslot):
    assert warmslot.call("/completion", {"model": "share", "prompt": prose(0, 200)})[0] == 400
    answer = warmslot.ok("/completion", {"model": "share", "prompt": prose(0, 100), **ENDLESS})
    assert (answer["tokens_predicted"], answer["warmslot"]["stopped"]) == (28, "context")


@pytest.mark.parametrize(("pauses", "most"), [(False, 2.0), (True, 1.05)])
def test_trimming_refuses_nothing_and_holds_its_cut(warmslot, pauses, most):
    conversation = Conversation(f"long {pauses}", 40, system="Keep this.")
    answers = []
    for _ in range(40):
        answers.append(conversation.ask(warmslot, 40, model="trim"))
        if pauses:
            warmslot.settle("trim")
    assert sum(map(evaluated, answers[1:])) <= most * 39 * (40 + TURN_MARKUP - 1)
    cuts = [answer["warmslot"].get("trimmed_messages", 0) for answer in answers]
    assert cuts == sorted(cuts)
    assert 2 <= len(set(cuts)) <= 4
    prompt = answers[-1]["warmslot"]["prompt"]
    assert prompt.startswith("<|im_start|>system\nKeep this.<|im_end|>\n<|im_start|>user\n")
    assert conversation.messages[-2]["content"] in prompt


@pytest.mark.parametrize("rounds", [20, 400])
def test_trimming_an_agents_run_keeps_its_task_and_whole_calls(warmslot, rounds):
    messages = [system("Be careful."), user("Tidy the docs.")]
    for number in range(rounds):
        messages += [assistant("", tool_calls=[call("{}", f"c{number}")]), result(prose(number, 60), f"c{number}")]
    prompt = warmslot.chat(messages, model="agent")["warmslot"]["prompt"]
    assert prompt.startswith("<|system|>\nBe careful.<|end|>\n<|user|>\nTidy the docs.<|end|>\n<|assistant|>\n<call>")
    assert 0 < prompt.count("<call>") == prompt.count("<|tool|>") < rounds
    assert messages[-1]["content"] in prompt


def test_a_single_turn_too_long_to_trim_is_still_refused(warmslot):
    messages = [user("Hi"), assistant("Hello"), user("river " * CONTEXT)]
    status, answer = warmslot.call("/v1/chat/completions", {"model": "trim", "messages": messages})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
