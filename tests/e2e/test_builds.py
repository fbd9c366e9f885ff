"""Other builds of llama-server: older ones for real, and faults of later ones through a fake."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import fake_server, models, programs
from benchmarks.support.serving import Warmslot
from benchmarks.support.talk import QUICK, Conversation, evaluated, hanging_request, user
from benchmarks.support.templates import path_of
from warmslot.cli.template_check import scripted_model

HELLO = [user("Hello")]


@pytest.mark.slow
def test_build_5649_is_refused_clearly(tmp_path):
    (tmp_path / "w.yaml").write_text(
        f"llama_server: {programs.llama_server(5649)}\nlisten: 0\nstate_dir: state\n"
        f"models: {{chat: {{model: {models.one_layer_model()}}}}}"
    )
    command = [sys.executable, "-m", "warmslot", "serve", "--config", tmp_path / "w.yaml"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 1
    assert "is too old" in outcome.stderr
    assert "9222 or later" in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_a_snapshot_of_build_9222_is_a_miss_for_the_current_build(tmp_path):
    conversation = Conversation(0)
    with Warmslot(tmp_path, QUICK, llama_server=models.conda_server()) as warmslot:
        conversation.ask(warmslot)
    assert list(tmp_path.glob("state/snapshots/**/*.kv"))
    with Warmslot(tmp_path, QUICK, llama_server=models.current_server()) as warmslot:
        assert evaluated(conversation.ask(warmslot)) > 200


def test_build_9222_gets_a_quantized_kv_cache_unless_the_flags_or_the_model_rule_it_out(tmp_path):
    plain = QUICK | {"model": models.one_layer_model(), "llama_server": models.conda_server()}
    narrow = scripted_model.write(tmp_path / "narrow.gguf", path_of("thinker").read_text())
    configured = {
        "default": plain,
        "chosen": plain | {"args": "-t 1 -ctk f16"},
        "no flash attention": plain | {"args": "-t 1 -fa off"},
        "current": plain | {"llama_server": models.current_server()},
        "narrow heads": plain | {"model": narrow, "args": "-t 1 --override-kv llama.attention.head_count=int:2"},
    }
    with Warmslot(tmp_path, models=configured, max_loaded_models=1) as warmslot:
        quantized = []
        for name in configured:
            warmslot.chat(HELLO, model=name)
            quantized += [name] * ("q8_0" in warmslot.servers()[0].cmdline())
        assert quantized == ["default"]
        assert warmslot.log.count("using a q8_0 KV cache") == 1


def test_the_chat_page_of_build_9222_is_served(tmp_path):
    with (
        Warmslot(tmp_path, QUICK, llama_server=models.conda_server()) as warmslot,
        warmslot.open("/") as page,
        warmslot.open("/bundle.css") as style,
    ):
        assert b"bundle.js" in page.read()
        assert style.headers["Content-Type"].startswith("text/css")
        assert len(style.read()) == int(style.headers["Content-Length"]) > 0


def newest(folder, quirks="comments", **model):
    keys = {"slots": 1, "context": 2048, "env": {"FAKE_QUIRKS": quirks}} | model
    return Warmslot(folder, keys, llama_server=fake_server.program(folder))


def stays_warm(warmslot):
    rivals = [Conversation(name) for name in "ab"]
    for conversation in rivals:
        conversation.ask(warmslot)
    return evaluated(rivals[0].ask(warmslot)) < 60


def test_its_replies_hide_the_models_path_and_keep_their_extra_fields(tmp_path):
    with newest(tmp_path) as warmslot:
        answers = [warmslot.chat(HELLO, verbose=True, max_tokens=-2, fake_tokens=3), warmslot.ok("/props")]
        answers += warmslot.events("/completion", {"prompt": "Hello there", "n_predict": 2})
    assert (answers[0]["usage"]["completion_tokens"], answers[0]["__verbose"]["truncated"]) == (3, False)
    assert str(models.one_layer_model()) not in str(answers)


def test_no_request_is_ever_pinned_to_a_busy_slot(tmp_path):
    def client(number):
        body = {"messages": [user(f"Hello {number % 3}")], "fake_pause": 0.002, "max_tokens": 20, "id_slot": 0}
        if number % 2:
            return warmslot.ok("/v1/chat/completions", body)
        with hanging_request(warmslot, body | {"stream": True}) as connection:
            return connection.recv(1)

    with newest(tmp_path, slots=2) as warmslot, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(client, range(60)))
        assert warmslot.status()["restarts"] == 0


@pytest.mark.parametrize("quirk", ["window", "full_window"])
def test_its_sliding_window_restores_are_found_out(tmp_path, quirk):
    with newest(tmp_path, quirk) as warmslot:
        assert warmslot.status()["snapshots"] == "none"
        assert warmslot.chat(HELLO)["choices"]


@pytest.mark.parametrize(("quirks", "snapshots"), [("rounding", "full"), ("rounding wrong_restore", "none")])
def test_a_restored_slot_may_round_as_far_as_a_live_one_does(tmp_path, quirks, snapshots):
    with newest(tmp_path, quirks) as warmslot:
        assert warmslot.status()["snapshots"] == snapshots


def test_the_doctor_reads_its_version_and_its_empty_list_of_devices(tmp_path):
    model = {"model": str(models.one_layer_model())}
    config = {"llama_server": str(fake_server.program(tmp_path)), "models": {"chat": model}}
    (tmp_path / "w.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "warmslot", "doctor", "--config", tmp_path / "w.yaml"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "0.5.0-dev" in report
    assert "GPU: none" in report


def test_its_500_on_a_full_disk_is_a_miss(tmp_path):
    with newest(tmp_path, "full_disk") as warmslot:
        assert not stays_warm(warmslot)


def test_its_refusal_of_an_older_snapshot_is_a_miss(tmp_path):
    # Set outside the configuration, so that the fingerprint does not give the change away.
    conversation, binary = Conversation("old"), fake_server.program(tmp_path)
    with Warmslot(tmp_path, QUICK, llama_server=binary, env={"FAKE_QUIRKS": "old_format"}) as warmslot:
        conversation.ask(warmslot)
    with Warmslot(tmp_path, QUICK, llama_server=binary) as warmslot:
        assert evaluated(conversation.ask(warmslot)) > 200
        assert warmslot.status()["events"]["failed_restore"] == 1


def test_its_keep_alive_comments_do_not_hide_a_hang(tmp_path):
    with newest(tmp_path, hang_seconds=0.5) as warmslot:
        Conversation("rates").ask(warmslot)
        assert warmslot.chat(HELLO, fake_hang=str(tmp_path / "once"))["choices"]
        assert warmslot.status()["restarts"] == 1
