"""Flags, fields and routes that a current llama-server has and build 9222 lacks, or that behave otherwise there."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import model_builders, models
from benchmarks.support.forcing import saying, scripted
from benchmarks.support.pictures import noise, showing
from benchmarks.support.serving import Bare, Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, evaluated, prose, reused, slot_states, user
from warmslot.cli.template_check import scripted_model

CHAT = "/v1/chat/completions"
FIM = ",".join(f"tokenizer.ggml.fim_{name}_token_id=int:{n}" for name, n in {"pre": 3, "suf": 4, "mid": 5}.items())
SHIFTING = ["--threads", "1", "--cache-reuse", "64", "--override-kv", FIM, "-np", "4", "-c", "16384"]
SHORT = {"grammar": 'root ::= "a"', "n_predict": 1}
# The server knows this family by its markers, and has a parser for it that takes only the channels that it knows.
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def current(folder, model, **settings):
    return Warmslot(folder, model, llama_server=models.current_server(), **settings)


@pytest.mark.parametrize("binary", [models.current_server, models.conda_server])
def test_a_reply_that_the_server_cannot_parse_keeps_its_text(tmp_path, binary):
    model = {
        "model": scripted_model.write(tmp_path / "puppet.gguf", CHANNELS),
        "args": scripted_model.ARGS,
        "context": 1024,
    }
    raw = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final answer<|message|>It is four."
    body = {"messages": [user("Two and two?")], **saying(raw)}
    with Warmslot(tmp_path, model, llama_server=binary()) as warmslot:
        answer, chunks = warmslot.ok(CHAT, body), list(warmslot.events(CHAT, body))
        assert warmslot.status()["lost"] == {}
    assert answer["choices"][0]["message"] == {
        "role": "assistant",
        "content": "It is four.",
        "reasoning_content": "Hm.",
    }
    assert answer["usage"]["completion_tokens"] == len(raw) + 1
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == "It is four."
    assert answer["warmslot"] == chunks[-1]["warmslot"] == {"stopped": "unparsable"}


@pytest.fixture(scope="module")
def shifting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shifting")
    with (
        current(folder, {"args": SHIFTING}) as warmslot,
        Bare(folder, models.one_layer_model(), *SHIFTING, binary=models.current_server()) as bare,
    ):
        yield warmslot, bare


@pytest.mark.parametrize("preamble", [0, 300])
def test_a_completion_that_drops_its_oldest_turn_waits_no_longer_than_on_a_bare_server(shifting, preamble):
    turns = [f"\nUser: {prose(preamble + number, 70)}\nBot: a" for number in range(12)]
    prompts = [prose("preamble", preamble) + "".join(turns[start : start + 5])[:-2] for start in range(8)]
    ours, theirs = (
        [evaluated(server.ok("/completion", {"prompt": prompt, **SHORT})) for prompt in prompts][1:]
        for server in shifting
    )
    assert sum(ours) <= sum(theirs)
    assert max(ours) < 100


def test_infill_whose_oldest_chunk_leaves_waits_no_longer_than_on_a_bare_server(shifting):
    chunks = [{"filename": f"{number}.txt", "text": prose(f"chunk {number}", 200)} for number in range(9)]
    code = {"input_prefix": prose("prefix", 100), "input_suffix": prose("suffix", 50), "id_slot": 0, **SHORT}
    ours, theirs = (
        [evaluated(server.ok("/infill", code | {"input_extra": chunks[start : start + 5]})) for start in range(5)][1:]
        for server in shifting
    )
    assert sum(ours) <= sum(theirs)
    assert max(ours) < 450


def test_a_cap_for_each_slot_leaves_all_slots_running_at_once(tmp_path):
    with current(tmp_path, {"args": "-t 1 --kv-unified-per-slot 4096"}) as warmslot, contextlib.ExitStack() as stack:
        assert (warmslot.status()["context"], warmslot.status()["servers"][0]["pool"]) == (4096, 16384)
        streams = [warmslot.events("/completion", {"prompt": prose(n, 1100), **ENDLESS}) for n in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(next, map(stack.enter_context, map(contextlib.closing, streams))))
        assert slot_states(warmslot) == ["decode"] * 4


@pytest.mark.parametrize("flags", ["--log-jsonl", "--verbose", "--log-jsonl --verbose", "--no-log-prefix"])
def test_no_log_holds_a_prompt_whatever_the_flags(tmp_path, flags):
    args = f"-t 1 {flags} --log-file own.log --log-prompts-dir prompts"
    with current(tmp_path, QUICK | {"slots": 1, "args": args}) as warmslot:
        for text in ("Say walrus walrus", "Say hello, walrus"):
            warmslot.chat([user(text)])
        assert warmslot.call(CHAT, {"messages": [user("walrus " * 5000)]})[0] == 400
        wait_for(lambda: str(warmslot.ok("/admin/logs")).count("stop processing") > 2, "the server's log")
        logs = [str(warmslot.ok("/admin/logs")), (tmp_path / "own.log").read_text(), warmslot.log]
    assert not [log for log in logs if "rus" in log]
    assert "stop processing" in logs[1]
    assert "--log-prompts-dir is ignored" in logs[2]
    assert not (tmp_path / "prompts").exists()


def test_prompts_are_logged_to_a_folder_if_the_operator_allows_it(tmp_path):
    with current(tmp_path, QUICK | {"args": "--log-prompts-dir prompts"}, log_prompts=True) as warmslot:
        warmslot.chat([user("walrus")])
    assert any("walrus" in path.read_text() for path in (tmp_path / "prompts").iterdir())


def test_the_doctor_knows_what_it_was_built_for(tmp_path):
    config = f"llama_server: {models.current_server()}\nmodels: {{chat: {{model: {models.one_layer_model()}}}}}"
    (tmp_path / "w.yaml").write_text(config)
    command = [sys.executable, "-m", "warmslot", "doctor", "--config", tmp_path / "w.yaml"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "built for" in report
    assert "it does not say" not in report
    assert "lost" not in report


def test_a_picture_survives_a_restart_in_its_snapshot(tmp_path):
    model, asked = QUICK | {"mmproj": models.tiling_projector()}, [showing(noise(0), prose(0, 50))]
    with current(tmp_path, model) as warmslot:
        first = warmslot.chat(asked, **SHORT)
    with current(tmp_path, model) as warmslot:
        second = warmslot.chat([*asked, first["choices"][0]["message"], user("And?")], **SHORT)
    assert reused(second) >= first["usage"]["prompt_tokens"] > 150


def test_verbose_has_the_raw_reply_and_no_path(tmp_path):
    raw = "<think>Hm.</think>Four."
    with current(tmp_path, scripted(tmp_path, "forgetful")) as warmslot:
        answer = warmslot.chat([user("Two and two?")], **saying(raw), verbose=True, return_tokens=True)
        assert warmslot.ok("/detokenize", {"tokens": answer["__verbose"]["tokens"]})["content"] == raw
    assert (answer["__verbose"]["content"], answer["__verbose"]["model"]) == (raw, "chat")
    assert str(tmp_path) not in str(answer)


def test_only_its_own_key_can_end_a_replys_reasoning(tmp_path):
    model = scripted(tmp_path, "forgetful", context=16384, loop_guard=False)
    body = {"messages": [user("Think."), {"role": "assistant", "content": "", "reasoning_content": "x"}]}
    body |= {"reasoning_control": True, "continue_final_message": "reasoning_content", "add_generation_prompt": False}
    with current(tmp_path, model, api_keys=["ann", "bob"], key="ann") as warmslot:
        stream = warmslot.events(CHAT, body | {"logit_bias": [["x", 1000]]})
        order = {"id": next(stream)["id"], "action": "reasoning_end"}
        assert not warmslot.ok(f"{CHAT}/control", order, {"Authorization": "Bearer bob"})["success"]
        assert warmslot.call(f"{CHAT}/control", order | {"action": "dance"})[0] == 400
        assert warmslot.ok(f"{CHAT}/control", order)["success"]
        assert any(chunk["choices"][0]["delta"].get("content") for chunk in stream)
        stream.close()
        warmslot.settle()
        assert not warmslot.ok(f"{CHAT}/control", order)["success"]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    files = ",".join(f"{model_builders.adapter(folder / f'{seed}.gguf', seed)}:0" for seed in range(2))
    model = QUICK | {"slots": 1, "args": ["-t", "1", "--lora-scaled", files]}
    with current(folder, model, api_keys=[{"key": "boss", "admin": True}, "ann"], key="boss") as warmslot:
        yield warmslot


ROUNDING = 0.2
"""With quantized weights, a token scores a little differently alone than in a batch."""


def score(warmslot, **fields):
    answer = warmslot.ok("/completion", {"prompt": prose("score", 99), "n_predict": 1, "n_probs": 8, **fields})
    return [top["logprob"] for top in answer["completion_probabilities"][0]["top_logprobs"]]


def test_conversations_on_different_adapters_stay_warm_and_apart(adapted):
    loras = [{}, *({"lora": [{"id": number, "scale": 1.0}]} for number in range(2))]
    crowd = [(Conversation("same words", 300), lora | SHORT) for lora in loras]
    for conversation, fields in crowd:
        assert reused(conversation.ask(adapted, **fields)) < 50
    assert all(conversation.is_warm(adapted, **fields) for conversation, fields in crowd * 2)

    cold = [score(adapted, cache_prompt=False, **lora) for lora in loras]
    for lora in loras:
        warm = score(adapted, **lora)
        assert [warm == pytest.approx(one, abs=ROUNDING) for one in cold] == [other is lora for other in loras]


def test_an_admin_chooses_the_adapters_for_everyone_and_no_path_is_shown(adapted):
    plain, tuned = score(adapted), score(adapted, lora=(chosen := [{"id": 1, "scale": 1.0}]))
    assert adapted.call("/lora-adapters", chosen, {"Authorization": "Bearer ann"})[0] == 403
    assert adapted.call("/lora-adapters", [{"id": 2, "scale": 1}])[0] == adapted.call("/lora-adapters", {})[0] == 400
    assert adapted.ok("/lora-adapters", chosen) == {"success": True}
    listed = adapted.ok("/lora-adapters", None, {"Authorization": "Bearer ann"})
    assert [(one["path"], one["scale"]) for one in listed] == [("0.gguf", 0), ("1.gguf", 1)]
    assert score(adapted) == pytest.approx(tuned, abs=ROUNDING)
    adapted.ok("/lora-adapters", [])
    assert score(adapted) == pytest.approx(plain, abs=ROUNDING)
