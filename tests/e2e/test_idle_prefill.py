"""What tokenizers and templates rewrite is evaluated between turns, or is kept from changing."""

import pytest

from benchmarks.support import models, templates
from benchmarks.support.forcing import Said, in_tokens, saying, scripted, talk, witness
from benchmarks.support.serving import Bare, Warmslot
from benchmarks.support.talk import prose
from benchmarks.support.templates import assistant, system, user

# The template's markers are plain text to this model, so a final full stop would merge with the next one.
REPLY = "Tea is one.\n\nCoffee is the other, and the stronger of the two"
GREETED = [system("Be kind."), assistant("Hello there."), user("Name two drinks.")]
TRIMMING = ["--threads", "1", "--chat-template-file", templates.path_of("trimming")]


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pause")
    worded = {"model": models.one_layer_model(), "slots": 1, "context": 1024, "args": TRIMMING}
    configured = {
        "worded": worded,
        "hasty": worded | {"plugins": {"canonicalize": {"prefill": False}}},
        "off": worded | {"plugins": {"canonicalize": False}},
        "forgetful": scripted(folder, "forgetful"),
    }
    with Warmslot(folder, models=configured, plugins=witness(folder)) as server:
        yield server


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    with Bare(folder, models.one_layer_model(), "--parallel", 1, "--ctx-size", 1024, *TRIMMING) as server:
        yield server


@pytest.fixture
def split(bare):
    """Token ids, with a boundary between the parts."""
    return lambda *parts: [token for part in parts for token in bare.ok("/tokenize", {"content": part})["tokens"]]


def slices_after(proxy, model, turn):
    """What `turn` returns, and how many slices were evaluated in the pause after it."""
    proxy.settle(model)
    before = proxy.status(model)["events"].get("idle_slice", 0)
    said = turn()
    proxy.record(said.answer)
    proxy.settle(model)
    return said, proxy.status(model)["events"].get("idle_slice", 0) - before


def test_a_streamed_reply_is_reused_though_the_blank_line_before_it_splits_anew(proxy, bare, split):
    def reply_tokens_lost(server):
        body = {"model": "hasty", "messages": GREETED, "stream_options": {"include_usage": True}}
        events = list(server.events("/v1/chat/completions", body | in_tokens(split(REPLY))))
        text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
        assert text == REPLY
        second = talk(server, "hasty", [*GREETED, assistant(text), user("One more.")])
        return events[-1]["usage"]["total_tokens"] - 1 - second.reused

    assert reply_tokens_lost(bare) > len(split(REPLY))
    assert reply_tokens_lost(proxy) == 0


@pytest.mark.parametrize(
    ("model", "fields"), [("hasty", {"json_schema": {"const": 7}, "logit_bias": [["7", 100]]}), ("off", saying("7"))]
)
def test_the_blank_line_is_left_alone_under_a_schema_and_with_canonicalize_off(proxy, bare, model, fields):
    ours, theirs = (Said(server.chat(GREETED, model=model, **fields | {"max_tokens": 8})) for server in (proxy, bare))
    assert ours.answer["usage"]["prompt_tokens"] == theirs.answer["usage"]["prompt_tokens"]
    assert ours.message["content"].strip() == theirs.message["content"].strip() == "7"


def test_the_pause_is_skipped_when_nothing_would_change(proxy, split):
    asked = [user("Usual?")]
    first, slices = slices_after(proxy, "worded", lambda: talk(proxy, "worded", asked, **in_tokens(split(REPLY))))
    assert slices == 0
    assert talk(proxy, "worded", [*asked, first.message, user("More.")]).reused == first.held


def test_an_unusual_split_is_put_right_in_the_pause(proxy, split):
    asked, forced = [user("Unusual?")], in_tokens(split(REPLY[:15], REPLY[15], REPLY[16:]))
    later = [*asked, assistant(REPLY), user("More.")]
    first = talk(proxy, "hasty", asked, **forced)
    cold = talk(proxy, "hasty", later)
    assert cold.reused < first.held - 8
    assert proxy.record(cold.answer)["miss"]["cause"] == "tokenizer"

    slices_after(proxy, "worded", lambda: talk(proxy, "worded", asked, **forced))
    assert talk(proxy, "worded", later).reused > len(split(first.prompt + REPLY))


@pytest.mark.parametrize(
    ("parts", "wanted_slices"),
    [((" Coffee is the stronger of the two.",), 0), ((" Cof", "f", "ee is the stronger of the two."), 1)],
)
def test_raw_completions_are_prefilled_too(proxy, split, parts, wanted_slices):
    def complete(prompt, **fields):
        return Said(proxy.ok("/v1/completions", {"model": "worded", "prompt": prompt, "max_tokens": 1} | fields))

    prompt = f"Here are {len(parts)} facts."
    _, slices = slices_after(proxy, "worded", lambda: complete(prompt, **in_tokens(split(*parts))))
    assert slices == wanted_slices
    whole = prompt + "".join(parts)
    assert complete(f"{whole} Next").reused == len(split(whole))


def test_a_long_rewrite_is_prefilled_in_slices(proxy):
    asked, answer = [user("Think first.")], prose("long", 250)
    spoken = f"<think>\nHm.\n</think>\n\n{answer}"
    _, slices = slices_after(proxy, "forgetful", lambda: talk(proxy, "forgetful", asked, spoken, max_tokens=2000))
    assert slices >= 2
    second = talk(proxy, "forgetful", [*asked, assistant(answer), user("More.")])
    assert "Hm." not in second.prompt
    assert second.answer["timings"]["prompt_n"] == len("More.<|end|>\n<|assistant|>\n")
