"""The example plugins, on real servers."""

import os
from pathlib import Path

import pytest

from benchmarks import thinker
from benchmarks.support.forcing import in_tokens, witness
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import QUICK, prose, user
from examples.mask import MASK
from tests.support import minilm
from tests.support.collector import attributes_of, collector
from tests.support.examples import example
from tests.support.searching import files_that_hold
from warmslot.cli.template_check import scripted_model

TEMPLATE = Path(os.environ.get("TEST_TEMPLATE") or thinker.TEMPLATE)
"""Qwen3's is not ours to ship. This one drops old reasoning as that does."""
ADDRESS = "zqzann@example.org"
FACTS = {
    "How long may I be on vacation?": "Every employee gets thirty days of holiday a year.",
    "Where do I leave my car?": "Parking spaces are behind the main building.",
    "When can I eat?": "The canteen serves lunch from noon until two.",
}
KEY = "secret-key"


@pytest.fixture(scope="module")
def spans():
    with collector() as found:
        yield found


@pytest.fixture(scope="module")
def warmslot(tmp_path_factory, spans):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "handbook").mkdir()
    (folder / "handbook/rules.md").write_text("\n\n".join(FACTS.values()))
    model = scripted_model.write(folder / "chat.gguf", TEMPLATE.read_text())
    chat = {"model": model, "slots": 1, "context": 8192, "args": scripted_model.ARGS}
    chat["plugins"] = example("retrieval", folder="handbook", passages=1) | example("mask")
    plugins = example("faq", answers={"Who are you?": "The helpdesk."}) | example("tracing", endpoint=spans[0])
    with Warmslot(
        folder,
        env={"OTEL_BSP_SCHEDULE_DELAY": "50"},
        key=KEY,
        api_keys=[{"key": KEY, "name": "ann", "admin": True, "max_concurrent": 1}],
        models={"chat": chat, "embed": {"model": minilm.embedder().gguf(), "args": QUICK["args"]}},
        plugins=plugins | witness(folder),
        log_prompts=True,
    ) as endpoint:
        yield endpoint


def tokens_of(warmslot, text):
    return warmslot.ok("/tokenize", {"model": "chat", "content": text})["tokens"]


def talk(warmslot, questions):
    """A client that drops reasoning. Returns the answers, and the tokens that it waited for over the floor."""
    messages = [{"role": "system", "content": prose(questions[0], 50)}]
    answers = []
    waited = floor = 0
    for number, question in enumerate(questions):
        # `/tokenize` passes the mask too, so these are the tokens of the address's mask.
        reply = f"<think>\n{ADDRESS} {prose(number, 30)}\n</think>\n\nFor {ADDRESS}: {prose(-number, 30)}"
        messages.append(user(question))
        answers.append(warmslot.chat(messages, model="chat", **in_tokens(tokens_of(warmslot, reply))))
        messages.append({"role": "assistant", "content": answers[-1]["choices"][0]["message"]["content"]})
        if number:
            prompt = answers[-1]["warmslot"]["prompt"]
            waited += answers[-1]["timings"]["prompt_n"]
            floor += len(tokens_of(warmslot, prompt[prompt.rindex("<|im_end|>\n<|im_start|>user") :]))
        warmslot.settle()
    return answers, waited / floor


def test_ten_turns_with_masking_and_retrieval_evaluate_only_what_is_new(warmslot):
    questions = [*FACTS] * 4
    answers, ratio = talk(warmslot, [f"{question} I am {ADDRESS}" for question in questions[:11]])
    assert ratio <= 1.1
    for question, answer in zip(questions, answers, strict=False):
        message = answer["choices"][0]["message"]
        assert ADDRESS in message["reasoning_content"]
        assert message["content"].startswith(f"For {ADDRESS}: ")
        assert FACTS[question] in answer["warmslot"]["prompt"].rpartition(question)[2]
    assert MASK.search(answers[-1]["warmslot"]["prompt"])
    warmslot.ok("/admin/unload", {"model": "chat"})
    wait_for(lambda: files_that_hold("masked.invalid", warmslot.state), "the conversation to be stored")
    assert (files_that_hold("zqzann", warmslot.state), "zqzann" in warmslot.log) == ([], False)


def test_retrieval_works_when_only_one_model_fits(warmslot):
    warmslot.config["max_loaded_models"] = 1
    assert warmslot.reload()
    answer = warmslot.chat([user("Is there a place for my vehicle?")], model="chat")
    assert "Parking spaces" in answer["warmslot"]["prompt"]
    assert warmslot.loaded() == ["chat"]


def test_a_known_question_is_answered_and_traced(warmslot, spans):
    chunks = list(warmslot.sdk().chat.completions.create(model="embed", messages=[user("who are you")], stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The helpdesk."
    identity = chunks[0].id.removeprefix("chatcmpl-")
    wait_for(lambda: any(attributes_of(span).get("gen_ai.response.id") == identity for span in spans[1]), "its span")
