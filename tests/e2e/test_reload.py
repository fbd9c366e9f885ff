"""Editing the configuration of a running Warmslot."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, user

HELLO = [user("Hello")]
NOTER = """
from warmslot.plugin import Plugin, hook

class Noter(Plugin):
    @hook
    def rewrite_request(self, request):
        request.notes["edition"] = 1
"""


@pytest.fixture
def warmslot(tmp_path):
    (tmp_path / "noter.py").write_text(NOTER)
    configured = {name: QUICK | {"model": models.one_layer_model(), "preload": True} for name in ("chat", "other")}
    with Warmslot(tmp_path, models=configured, plugins={"noter": {"path": "noter.py"}}) as endpoint:
        yield endpoint


@contextlib.contextmanager
def traffic(warmslot):
    """Requests without a break. Any that fails fails the test."""
    done = threading.Event()

    def client():
        while not done.is_set():
            warmslot.ok("/completion", {"model": "chat", "prompt": "Go", **ENDLESS, "max_tokens": 5})

    with ThreadPoolExecutor() as pool:
        running = pool.submit(client)
        try:
            yield
        finally:
            done.set()
        running.result()


def test_plugins_keys_and_aliases_change_with_no_restart(warmslot, tmp_path):
    servers, conversation = warmslot.servers(), Conversation("steady")
    conversation.ask(warmslot)
    with traffic(warmslot):
        warmslot.config["plugins"]["loop_guard"] = {"max_tokens": 3}
        warmslot.config["models"]["other"]["aliases"] = ["gpt"]
        assert warmslot.reload()
        assert warmslot.reload(lambda: (tmp_path / "noter.py").write_text(NOTER.replace("1", "2")))
    answer = warmslot.chat(HELLO, model="gpt", **ENDLESS)
    assert (answer["model"], answer["warmslot"]) == ("other", {"edition": 2, "stopped": "max_tokens"})
    assert conversation.is_warm(warmslot)

    warmslot.config["api_keys"] = ["new"]
    assert warmslot.reload()
    assert warmslot.call("/v1/models")[0] == 401
    assert warmslot.servers() == servers


def test_only_the_changed_model_restarts_and_no_request_is_dropped(warmslot):
    _, other = warmslot.servers()
    with traffic(warmslot):
        warmslot.config["models"]["chat"]["context"] = 1024
        assert warmslot.reload()
        wait_for(lambda: warmslot.status().get("context") == 1024, "the new server")
        warmslot.config["models"]["chat"]["plugins"] = {"loop_guard": {"max_context_shifts": 1}}
        assert warmslot.reload()
        wait_for(
            lambda: any("--context-shift" in server.cmdline() for server in warmslot.servers()), "the plugin's flag"
        )
    assert other in warmslot.servers()


def test_models_come_and_go(warmslot):
    stream = warmslot.events("/completion", {"model": "other", "prompt": "Go", **ENDLESS, "max_tokens": 700})
    next(stream)
    warmslot.config["models"]["third"] = warmslot.config["models"].pop("other")
    assert warmslot.reload()
    assert list(stream)[-1]["tokens_predicted"] == 700
    assert warmslot.call("/v1/chat/completions", {"model": "other", "messages": HELLO})[0] == 404
    assert warmslot.chat(HELLO, model="third")["model"] == "third"
    wait_for(lambda: len(warmslot.servers()) == 2, "the old server's end")


def test_a_broken_edit_is_reported_and_ignored(warmslot, tmp_path):
    servers = warmslot.servers()
    with traffic(warmslot):
        for broken in ("models: [", "", "modles: {}"):
            assert not warmslot.reload(lambda text=broken: warmslot.config_path.write_text(text))
        assert "Did you mean `models`?" in warmslot.log
        assert warmslot.reload()
        assert not warmslot.reload(lambda: (tmp_path / "noter.py").write_text("class"))
        assert not warmslot.reload(lambda: warmslot.process.send_signal(signal.SIGHUP))
        assert warmslot.servers() == servers

        assert warmslot.reload(lambda: (tmp_path / "noter.py").write_text(NOTER))
        warmslot.config["models"]["chat"]["args"] = ["--no-such-flag"]
        warmslot.config["listen"] = "127.0.0.1:1"
        warmslot.reload()
        wait_for(lambda: "earlier settings stay in force" in warmslot.log, "the refusal")
    assert "A change of `listen` takes effect at the next start" in warmslot.log
    assert warmslot.chat(HELLO)["choices"]
