"""A build that breaks something must cost a warning, and never a wrong answer or a silent slowdown."""

import json
import subprocess
import sys

import pytest

from benchmarks.support import fake_server, models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import Conversation, evaluated, hanging_request, user
from warmslot.llamacpp.feature_checks import PERSISTENT, WINDOW

BREAKS = {
    "no_progress": ["progress"],
    "new_progress": ["progress"],
    "new_slots": ["slot_states", "raw_replies"],
    "no_pins": ["pins", "snapshots"],
    "no_chat_pins": ["pins", "snapshots"],
    "no_counts": ["raw_replies"],
    "unwrapped_chat": ["exact_prompts"],
    "window": ["snapshots"],
    "wrong_restore": ["snapshots"],
}
# It changes every prompt, as `canonicalize` does to some.
RESPELLER = """
from warmslot.plugin import Plugin, Prompt, hook

class Respeller(Plugin):
    @hook
    def rewrite_prompt(self, prompt, model):
        return Prompt(prompt.history.replace("user\\n", "user\\n\\n", 1)) if model.exact_prompts else None
"""


def faked(folder, quirks="", slots=2, **settings):
    """The quirks are outside the configuration, so that the fingerprint does not give a change away."""
    (folder / "quirks").write_text(quirks)
    binary = folder / "fake-server" if (folder / "fake-server").exists() else fake_server.program(folder)
    env = {"FAKE_QUIRKS_FILE": str(folder / "quirks")}
    return Warmslot(folder, {"slots": slots, "context": 2048}, llama_server=binary, env=env, **settings)


@pytest.mark.parametrize(("quirk", "lost"), BREAKS.items())
def test_a_feature_that_fails_at_load_is_off_and_shown_and_chats_stay_warm(tmp_path, quirk, lost):
    with faked(tmp_path, quirk) as warmslot:
        shown = warmslot.status()["lost"]
        assert list(shown) == lost
        with warmslot.open("/admin/view") as page:
            assert page.read().count(b"<b>Lost</b>") == len(lost)
        assert all(f"WARNING: chat has lost {loss}" in warmslot.log for loss in shown.values())

        conversation = Conversation("steady")
        for _ in range(PERSISTENT + 1):
            answer = conversation.ask(warmslot, max_tokens=3)
        assert (answer["usage"]["completion_tokens"], evaluated(answer) < 60) == (3, True)
        with hanging_request(warmslot, {"messages": [user("Hi")], "stream": True, "fake_pause": 0.01}) as connection:
            connection.recv(1)
        warmslot.settle()
        assert (warmslot.status()["lost"], warmslot.status()["restarts"]) == (shown, 0)
        assert "Traceback" not in warmslot.log


@pytest.mark.parametrize(
    ("quirk", "lost"),
    [
        ("no_progress", "progress"),
        ("new_slots", "slot_states"),
        ("shifted_pins", "pins"),
        ("no_counts", "raw_replies"),
        ("unwrapped_chat", "exact_prompts"),
        ("window", "snapshots"),
        ("full_disk", "snapshots"),
    ],
)
def test_a_feature_that_fails_while_serving_is_counted_and_warned_of_once(tmp_path, quirk, lost):
    (tmp_path / "respeller.py").write_text(RESPELLER)
    with faked(tmp_path, plugins={"respeller": {"path": "respeller.py"}}) as warmslot:
        crowd = [Conversation(number) for number in range(3)]

        def play(rounds):
            for conversation in crowd * rounds:
                conversation.ask(warmslot)
            warmslot.settle()
            return warmslot.status()

        assert play(2)["lost"] == {}
        (tmp_path / "quirks").write_text(quirk)
        status = play(2 * PERSISTENT)
        assert lost in status["lost"]
        assert status["events"][f"failed_{lost}"] >= PERSISTENT
        assert warmslot.log.count(f"chat has lost `{lost}`") == 1
        assert not list(warmslot.state.glob("probes/*/*"))
        (tmp_path / "quirks").write_text("")
        assert play(WINDOW)["lost"] == {}


def test_the_verdict_is_kept_until_the_build_behind_the_script_changes(tmp_path):
    conversation = Conversation("kept")
    with faked(tmp_path) as warmslot:
        conversation.ask(warmslot)
    with faked(tmp_path, "no_counts") as warmslot:
        assert warmslot.status()["lost"] == {}
        assert evaluated(conversation.ask(warmslot)) < 60
    with faked(tmp_path, "no_counts upgraded") as warmslot:
        assert list(warmslot.status()["lost"]) == ["raw_replies"]
        assert evaluated(conversation.ask(warmslot)) > 200
        assert "failed_restore" not in warmslot.status()["events"]


def test_a_build_that_changes_under_a_running_warmslot_is_tested_too(tmp_path):
    with faked(tmp_path) as warmslot:
        (tmp_path / "quirks").write_text("upgraded window")
        warmslot.servers()[0].kill()
        wait_for(lambda: warmslot.status()["restarts"] and warmslot.status()["servers"][0]["up"], "the restart")
        assert warmslot.chat([user("Hello")])["choices"]
        assert (warmslot.status()["build"], list(warmslot.status()["lost"])) == ("b2-fake", ["snapshots"])


@pytest.mark.parametrize("quirk", ["full_memory", "full_memory silent_save"])
def test_snapshots_are_tried_on_disk_if_memory_is_short(tmp_path, quirk):
    with faked(tmp_path, quirk) as warmslot:
        assert warmslot.status()["snapshots"] == "full"
        assert not list(warmslot.state.glob("probe-*"))


def test_a_lack_of_room_is_not_held_against_the_model(tmp_path):
    with faked(tmp_path, "full_everywhere") as warmslot:
        assert "no snapshot could be written" in warmslot.status()["lost"]["snapshots"]
    with faked(tmp_path) as warmslot:
        assert warmslot.status()["snapshots"] == "full"


def test_a_damaged_verdict_is_made_again(tmp_path):
    with faked(tmp_path) as warmslot:
        (verdict,) = warmslot.state.glob("probes/*/*.json")
    verdict.write_text('{"lost": {"gone": ')
    with faked(tmp_path, "window") as warmslot:
        assert list(warmslot.status()["lost"]) == ["snapshots"]


def test_the_doctor_says_what_was_proved_and_what_was_lost(tmp_path):
    model = {"model": str(models.one_layer_model()), "env": {"FAKE_QUIRKS": "no_counts"}}
    config = {"llama_server": str(fake_server.program(tmp_path)), "models": {"chat": model}}
    (tmp_path / "w.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "warmslot", "doctor", "--config", tmp_path / "w.yaml"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Proved: progress, slot_states, pins, exact_prompts, snapshots\n" in report
    assert "WARNING: lost `raw_replies`: `/slots` does not show a finished reply." in report
