"""Nothing that a scope is told depends on another scope's text, however a model's requests are placed."""

import contextlib
import itertools
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.support import fake_server, models
from benchmarks.support.serving import Bare, Warmslot, wait_for
from benchmarks.support.talk import QUICK, Conversation, prose, reused, user
from warmslot.config.mistakes import ConfigError
from warmslot.config_loader import ConfigSource

KEYS = [{"key": "ops", "admin": True}, "ann", "bob"]
PLAIN = {"grammar": 'root ::= "a"', "temperature": 0, "max_tokens": 1}
VARYING = ("id", "created", "id_slot", "_at", "_ms", "_duration", "_second")
"""Fields with such endings differ between any two runs. A slot's number follows the order of requests."""
UNPRICED = {"plugins": {"affinity": False}}
"""With no snapshots, whose slot is evicted would otherwise depend on the clock."""
SERIALS = itertools.count()


def bearer(key, person=None):
    return {"Authorization": f"Bearer {key}"} | ({"X-Warmslot-Scope": person} if person else {})


def without_snapshots(**keys):
    return QUICK | {"mmproj": models.tiny_projector(), "llama_server": models.conda_server()} | keys


def faked(folder, quirks):
    return QUICK | UNPRICED | {"llama_server": fake_server.program(folder), "env": {"FAKE_QUIRKS": quirks}}


def on_a_bare_server(folder, stack):
    bare = stack.enter_context(Bare(folder, models.one_layer_model(), "--threads", 1, "--ctx-size", 2048))
    return {"urls": [bare.url]}


def on_a_worker(folder, stack):
    """The worker has one key and no snapshots, so it learns of scopes from the router's header alone."""
    (folder / "worker").mkdir()
    stack.worker = Warmslot(folder / "worker", without_snapshots(**UNPRICED), api_keys=["w"], key="w")
    return {"urls": [stack.enter_context(stack.worker).url], "api_key": "w"}


MODES = {
    "snapshots": lambda folder, stack: QUICK,
    "no snapshots": lambda folder, stack: without_snapshots(**UNPRICED),
    "failed restores": lambda folder, stack: faked(folder, "wrong_restore"),
    "failed pins": lambda folder, stack: faked(folder, "no_pins"),
    "bare server": on_a_bare_server,
    "worker": on_a_worker,
}


@pytest.fixture(scope="module", params=MODES)
def warmslot(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scopes")
    with contextlib.ExitStack() as stack:
        model = MODES[request.param](folder, stack)
        if "urls" not in model:
            model = {"model": models.one_layer_model()} | model
        endpoint = stack.enter_context(Warmslot(folder, models={"chat": model}, api_keys=KEYS, key="ops"))
        endpoint.mode = request.param
        endpoint.settle = getattr(stack, "worker", endpoint).settle
        yield endpoint


def as_chat(text):
    return "/v1/chat/completions", {"messages": [user(text)], "verbose": True, **PLAIN}


def as_completion(text):
    return "/completion", {"prompt": text, "return_progress": True, **PLAIN}


def as_messages(text):
    return "/v1/messages", {"model": "chat", "messages": [user(text)], "max_tokens": 1, "temperature": 0}


def as_response(text):
    return "/v1/responses", {"model": "chat", "input": text, "max_output_tokens": 16, "temperature": 0, **PLAIN}


def as_ollama(text):
    return "/api/chat", {"model": "chat", "messages": [user(text)], "options": {"num_predict": 1, "temperature": 0}}


def counts(text):
    """Every whole number of an answer, under its name."""
    pairs = re.findall(r'"(\w+)": ?(\d+)[,}]', text)
    return [(name, int(number)) for name, number in pairs if not name.endswith(VARYING)]


def told(warmslot, form, text, caller, stream):
    path, body = form(text)
    with warmslot.open(path, body | {"stream": stream}, caller) as response:
        answer = response.read().decode()
    assert response.status == 200, answer
    warmslot.settle()
    return counts(answer)


@settings(max_examples=5, phases=[Phase.generate])
@given(
    form=st.sampled_from([as_chat, as_completion, as_messages, as_response, as_ollama]),
    guesses=st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1, max_size=3),
    stream=st.booleans(),
    same_key=st.booleans(),
)
def test_what_a_scope_is_told_does_not_depend_on_what_another_has_sent(warmslot, form, guesses, stream, same_key):
    """Bob makes the same guesses twice: beside a stranger's text, and beside the very text that he guesses at."""
    serial = next(SERIALS)
    opening = f"{serial:04} {prose(serial, 40)}"
    secret = prose(f"secret {serial}", 30).split()

    def play(world, hers):
        ann, bob = bearer("ann", f"{world} {serial}"), bearer("ann" if same_key else "bob", f"bob {world} {serial}")
        heard = []
        for right, is_repeated in guesses:
            told(warmslot, form, hers, ann, stream)
            guess = " ".join([opening, *secret[:right], *["wrong"] * (31 - right)])
            heard += [told(warmslot, form, guess, bob, stream) for _ in range(1 + is_repeated)]
        return heard

    beside_a_stranger = play(1, f"{serial:04} {prose(f'other {serial}', 70)}")
    assert play(2, " ".join([opening, *secret])) == beside_a_stranger


def test_a_scope_still_reuses_its_own_conversation(warmslot):
    conversation, ann = Conversation("own"), bearer("ann")
    first = conversation.ask(warmslot, headers=ann, **PLAIN)
    warmslot.settle()  # With reuse unpriced, her next turn would not wait for a slot that is doing idle prefill.
    warmslot.chat([user(prose("between", 50))], bearer("bob"), **PLAIN)
    expected = 0 if warmslot.mode == "failed pins" else first["usage"]["prompt_tokens"] - 8
    assert reused(conversation.ask(warmslot, headers=ann, **PLAIN)) >= expected


@pytest.mark.parametrize("newcomer", ["header", "reload"])
def test_a_lone_user_has_the_servers_own_cache_until_a_second_scope_appears(tmp_path, newcomer):
    with Warmslot(tmp_path, without_snapshots(), api_keys=KEYS[:1], key="ops") as warmslot:
        crowd = [Conversation(number) for number in range(3)]
        for conversation in crowd:
            conversation.ask(warmslot, **PLAIN)
        assert all(reused(conversation.ask(warmslot, 100, **PLAIN)) > 200 for conversation in crowd * 2)

        if newcomer == "reload":
            warmslot.config["api_keys"] = KEYS
            assert warmslot.reload()
        bob = bearer("bob") if newcomer == "reload" else bearer("ops", "bob")
        openings = [conversation.messages[:1] for conversation in crowd]
        assert [reused(warmslot.chat(messages, bob, **PLAIN)) < 40 for messages in openings] == [True] * 3


def test_an_embedding_reuses_nothing_of_another_scope(tmp_path):
    """Build 9222 reuses prompts for a causal embedding model. No answer shows that, but its speed does, and the log."""
    args = ["--threads", "1", "--embeddings", "--pooling", "last"]
    seeing = without_snapshots(model=models.one_layer_model(), args=args)
    both = {"snapshots": seeing | {"mmproj": "none"}, "none": seeing}
    text = prose("embedded", 200)
    with Warmslot(tmp_path, models=both, api_keys=KEYS, key="ops") as warmslot:

        def choices(model):
            return [line for line in warmslot.ok("/admin/logs").get(model, ()) if "selected slot by" in line]

        def is_found(model, key):
            before = len(choices(model))
            warmslot.ok("/v1/embeddings", {"model": model, "input": text}, bearer(key))
            warmslot.settle(model)
            return any("similarity" in line for line in wait_for(lambda: choices(model)[before:], "the log"))

        for model in both:
            warmslot.ok("/completion", {"model": model, "prompt": text, **PLAIN}, bearer("bob"))
            warmslot.settle(model)
            assert [is_found(model, key) for key in ("ann", "ann", "bob", "ann")] == [False, True, False, False]


@pytest.mark.parametrize(
    "flags",
    ["--spec-type ngram-mod", "--spec_type=draft-simple,ngram-cache", "--spec-type ngram-map-k4v", "--spec-default"],
)
def test_a_pool_of_drafts_is_refused_where_keys_have_several_scopes(tmp_path, flags):
    def load(*keys):
        model = {"model": str(models.one_layer_model()), "args": flags}
        return ConfigSource(data={"models": {"chat": model}, "api_keys": list(keys)}).load()

    assert load("ann")
    assert load({"key": "ann", "scope": "team"}, {"key": "bob", "scope": "team"})
    with pytest.raises(ConfigError, match="ngram-simple"):
        load("ann", "bob")


def test_a_pool_of_drafts_ends_when_a_second_scope_appears(tmp_path):
    drafting = QUICK | {"args": ["--threads", "1", "--spec-type", "ngram-mod", "--spec-ngram-mod-n-min", "1"]}
    known, secret = prose("known", 60), prose("secret", 60)
    with Warmslot(tmp_path, drafting, env={"LLAMA_ARG_SPEC_TYPE": "ngram-mod"}) as warmslot:

        def accepted(person):
            body = {"prompt": known, "grammar": f'root ::= " {secret}"', "temperature": 0, "max_tokens": 60}
            answer = warmslot.ok("/completion", body, {"X-Warmslot-Scope": person})
            return answer["timings"].get("draft_n_accepted", 0)

        accepted("ann")
        assert accepted("ann") > 10
        assert accepted("bob") == 0
        wait_for(lambda: "ngram-simple" in warmslot.log, "the warning")
