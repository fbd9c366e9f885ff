"""Hybrid and sliding-window models, whose state can't be cut at any token, on the current build and on 9222."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Bare, Warmslot, wait_for
from benchmarks.support.talk import AS_BARE, TURN_MARKUP, evaluated, prose, reused, user
from benchmarks.support.templates import assistant, system
from tests.support.dialects import picture

YES = {"logit_bias": [[" Yes", 100]]}
ARGS = ["--threads", "1"]
KINDS = {"hybrid": models.hybrid_model, "sliding": models.sliding_window_model}


def serve(folder, binary, args=ARGS):
    configured = {name: {"model": model(), "slots": 2, "context": 2048, "args": args} for name, model in KINDS.items()}
    return Warmslot(folder, models=configured, llama_server=binary)


@pytest.fixture(scope="module", params=["current", "9222"])
def binary(request):
    return models.conda_server() if request.param == "9222" else models.llama_server()


@pytest.fixture(scope="module")
def proxy(binary, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("resume"), binary) as server:
        yield server


def evict(proxy, model):
    for number in range(2):
        proxy.chat([user(prose(f"stranger {number}", 30))], model=model, **YES)


@pytest.mark.parametrize("model", KINDS)
def test_a_new_session_starts_after_the_system_prompt_and_old_turns_leave_one_snapshot(tmp_path, binary, model):
    """With a second slot, measured prices would decide whether a turn is evicted at all."""
    preamble, history = system(prose(model, 900)), []
    keys = {"model": KINDS[model](), "slots": 1, "context": 2048, "args": ARGS}
    with Warmslot(tmp_path, keys, llama_server=binary) as proxy:
        for turn in range(8):
            answer = proxy.chat([preamble, *history, asked := user(prose(turn, 40))], **YES)
            assert not turn or evaluated(answer) <= 40 + TURN_MARKUP
            history += [asked, answer["choices"][0]["message"]]
            evict(proxy, "chat")
        # The chat and the two strangers each have their last turn, and may have a resume point.
        wait_for(lambda: proxy.ok("/admin/status")["snapshots"]["count"] <= 6, "the old turns to be superseded")
        assert evaluated(proxy.chat([preamble, user(prose("new", 40))], **YES)) <= 40 + TURN_MARKUP


@pytest.mark.parametrize("model", KINDS)
def test_where_two_prompts_have_parted_a_third_resumes(proxy, model):
    document = prose(f"{model} document", 900)
    answers = []
    for number in range(3):
        answers.append(proxy.chat([user(f"{document} {number} {prose(number, 600)}")], model=model, **YES))
        evict(proxy, model)
    assert reused(answers[2]) >= 900


@pytest.mark.parametrize("model", KINDS)
def test_users_who_arrive_together_evaluate_their_system_prompt_once(proxy, model):
    preamble = system(prose(f"{model} rush", 1200))
    with ThreadPoolExecutor(4) as clients:
        answers = clients.map(lambda n: proxy.chat([preamble, user(prose(n, 40))], model=model, **YES), range(4))
    assert sum(map(evaluated, answers)) < 1200 + 4 * 60


def test_questions_about_one_image_encode_it_at_most_twice(tmp_path):
    model = {"model": models.hybrid_model(), "mmproj": models.hybrid_projector(), "slots": 1, "context": 2048}
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture('red')}"}}
    with Warmslot(tmp_path, model | {"args": ARGS}, llama_server=models.current_server()) as proxy:
        texts = [[{"type": "text", "text": prose(seed, 100)} for seed in ("before", number)] for number in range(3)]
        answers = [proxy.chat([user([before, image, after])], **YES) for before, after in texts]
    assert evaluated(answers[2]) <= 100 + TURN_MARKUP < reused(answers[2])


@pytest.mark.parametrize("model", KINDS)
def test_edits_branches_evictions_and_a_restart_leave_log_probabilities_as_in_a_cold_run(tmp_path, model):
    draw, systems = random.Random(model), [system(prose(seed, 300)) for seed in "ab"]
    histories = [[draw.choice(systems)] for _ in range(4)]
    fields = {"model": model, "logprobs": True, "top_logprobs": 5, "max_tokens": 1}
    cached = total = 0
    with Bare(tmp_path, KINDS[model](), "-c", 2048, "-np", 1, *ARGS) as cold:
        for _ in range(2):
            with serve(tmp_path, models.llama_server(), AS_BARE) as proxy:
                for _ in range(12):
                    source, at = draw.choice(histories), draw.randrange(len(histories))
                    undone = min(draw.choice((0, 0, 0, 1, 2)), len(source) // 2)
                    messages = [*source[: len(source) - 2 * undone], user(prose(draw.random(), draw.randrange(5, 90)))]
                    answers = proxy.chat(messages, **fields), cold.chat(messages, cache_prompt=False, **fields)
                    ours, theirs = (one["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for one in answers)
                    assert [one["logprob"] for one in ours] == pytest.approx(
                        [one["logprob"] for one in theirs], abs=0.01
                    )
                    histories[at] = [*messages, assistant("Yes")]
                    cached, total = cached + reused(answers[0]), total + evaluated(answers[1])
    assert cached > 0.7 * total


@pytest.mark.parametrize("weights", [models.hybrid_model, models.tiny_model])
def test_a_shared_prompt_serves_every_key_and_nothing_after_it_is_shared(tmp_path, weights):
    declared, secret = prose("declared", 600), prose("secret", 200)
    (tmp_path / "support.txt").write_bytes(b"\xef\xbb\xbf" + declared.encode() + b"\r\n")
    model = {"model": weights(), "slots": 1, "context": 2048, "args": ARGS, "shared_prompts": ["support.txt"]}

    def ask(key, text):
        return reused(proxy.chat([system(text), user(secret)], {"Authorization": f"Bearer {key}"}, **YES))

    with Warmslot(tmp_path, model, api_keys=["ann", "bob"], key="ann") as proxy:
        wait_for(lambda: "a shared prompt of" in proxy.log, "the shared prompt")
        asked = [("ann", declared), ("bob", declared), ("ann", f"{declared} And more.")]
        assert all(598 <= ask(key, text) <= 610 for key, text in asked)
        assert proxy.reload(lambda: (tmp_path / "support.txt").write_text(f"New: {declared}"))
        wait_for(lambda: proxy.log.count("a shared prompt of") == 2, "the edited prompt")
        assert 598 <= ask("bob", f"New: {declared}") <= 612


@pytest.mark.parametrize("model", KINDS)
def test_a_regeneration_resumes_from_the_live_slots_checkpoint(proxy, model):
    messages = [system(prose(f"{model} again", 300)), user(prose("again", 600))]
    proxy.chat(messages, model=model, max_tokens=8, **YES)
    assert evaluated(proxy.chat(messages, model=model, **YES)) <= TURN_MARKUP
