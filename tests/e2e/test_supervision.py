"""Starting, crashing and stopping."""

import shutil
import signal
import socket
import stat
from pathlib import Path

import psutil
import pytest

from benchmarks.support import models
from benchmarks.support.serving import Warmslot, is_alive, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, hanging_request, slot_states, user


def flag(server, name):
    words = server.cmdline()
    return words[words.index(name) + 1]


def failure_of(warmslot):
    assert warmslot.process.wait(60) == 1
    assert "Traceback" not in warmslot.log
    return warmslot.log


def test_a_server_listens_privately_and_wants_a_key(tmp_path):
    with Warmslot(tmp_path, QUICK) as warmslot:
        (server,) = warmslot.servers()
        path = Path(flag(server, "--host"))
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        assert not server.net_connections("inet")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            connection.sendall(b"GET /slots HTTP/1.1\r\nHost: x\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_health_is_503_until_the_model_is_ready(tmp_path):
    gate, slow = tmp_path / "gate", tmp_path / "slow-server"
    slow.write_text(f'#!/bin/sh\nuntil [ -e "{gate}" ]; do sleep 0.05; done\nexec "{models.llama_server()}" "$@"\n')
    slow.chmod(0o755)
    warmslot = Warmslot(tmp_path, QUICK, llama_server=slow)
    try:
        assert wait_for(warmslot.health, "the port") == 503
        gate.touch()
        warmslot.wait_until_ready()
        wait_for(lambda: f"curl {warmslot.url}/v1/chat/completions" in warmslot.log, "the example")
    finally:
        warmslot.stop()


def test_a_crashed_server_is_restarted_with_backoff(tmp_path):
    with Warmslot(tmp_path, QUICK) as warmslot:
        for _ in range(2):
            (server,) = warmslot.servers()
            server.kill()
            assert warmslot.chat([user("Still there?")])["usage"]["completion_tokens"] == 1
        assert warmslot.status()["servers"][0]["restarts"] == 2
        assert warmslot.log.index("again in 0.25 s") < warmslot.log.index("again in 0.5 s")
        assert "SIGKILL" in warmslot.log


def test_a_stream_whose_server_dies_ends_with_an_error(tmp_path):
    with Warmslot(tmp_path, QUICK) as warmslot:
        events = warmslot.events("/v1/chat/completions", {"messages": [user("Go on.")], **ENDLESS})
        next(event for event in events if event["choices"][0]["delta"].get("content"))
        warmslot.servers()[0].kill()
        assert list(events)[-1]["error"]["code"] == "server_lost"


def test_a_restart_that_fails_is_a_503_with_its_cause(tmp_path):
    model = tmp_path / "model.gguf"
    model.symlink_to(models.one_layer_model())
    with Warmslot(tmp_path, QUICK | {"model": model}) as warmslot:
        model.unlink()
        warmslot.servers()[0].kill()
        status, answer = warmslot.call("/v1/chat/completions", {"messages": [user("Hi")]})
        assert status == 503
        assert "model.gguf" in answer["error"]["message"]
        model.symlink_to(models.one_layer_model())
        wait_for(lambda: warmslot.status()["servers"][0]["up"], "the restart")
        assert warmslot.chat([user("Hi")])["choices"]


@pytest.mark.parametrize(("args", "cause"), [(["--no-such-flag"], "has no --no-such-flag"), (["-ctk", "q9"], "-ctk")])
def test_a_bad_flag_is_reported(tmp_path, args, cause):
    assert cause in failure_of(Warmslot(tmp_path, {"args": args}))


def test_a_damaged_model_is_reported(tmp_path):
    model = tmp_path / "cut.gguf"
    model.write_bytes(models.one_layer_model().read_bytes()[:5_000_000])
    assert "cut.gguf is cut short" in failure_of(Warmslot(tmp_path, {"model": model}))


def test_a_taken_port_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        log = failure_of(Warmslot(tmp_path, listen=f"127.0.0.1:{taken.getsockname()[1]}"))
    assert "Address already in use" in log


def test_nothing_outlives_a_killed_warmslot(tmp_path):
    with Warmslot(tmp_path, QUICK | {"replicas": 2}) as warmslot:
        family = psutil.Process(warmslot.process.pid).children(recursive=True)
        runtime = Path(flag(warmslot.servers()[0], "--host")).parent
        with hanging_request(warmslot, {"messages": [user("Go on.")], **ENDLESS}):
            wait_for(lambda: "decode" in slot_states(warmslot), "generation")
            warmslot.servers()[1].suspend()
            warmslot.process.kill()
            wait_for(lambda: not any(map(is_alive, family)), "every child to end")
    assert not runtime.exists()


def test_ctrl_c_lets_a_reply_end_and_refuses_new_ones(tmp_path):
    with Warmslot(tmp_path, QUICK) as warmslot:
        family = psutil.Process(warmslot.process.pid).children(recursive=True)
        (server,) = warmslot.servers()
        events = warmslot.events("/completion", {"prompt": "Go", **ENDLESS, "max_tokens": 150})
        next(events)
        server.suspend()
        warmslot.process.send_signal(signal.SIGINT)
        wait_for(lambda: warmslot.health() == 503, "the drain")
        assert warmslot.call("/completion", {"prompt": "Hi"})[1]["error"]["code"] == "shutting_down"
        server.resume()
        assert list(events)[-1]["tokens_predicted"] == 150
        assert warmslot.process.wait(60) == 0
        wait_for(lambda: not any(map(is_alive, family)), "every child to end")
        assert "Traceback" not in warmslot.log


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with Warmslot(tmp_path, QUICK | {"context": 8192}, limits={"drain_seconds": 600}) as warmslot:
        conversation = Conversation("kept")
        conversation.ask(warmslot)
        events = warmslot.events("/completion", {"prompt": "Go", **ENDLESS})
        next(events)
        warmslot.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Ctrl-C again" in warmslot.log, "the drain")
        warmslot.process.send_signal(signal.SIGINT)
        assert list(events)[-1]["error"]["code"] == "shutting_down"
        assert warmslot.process.wait(60) == 0
    with Warmslot(tmp_path, QUICK | {"context": 8192}) as warmslot:
        assert conversation.is_warm(warmslot)


def test_pasted_flags_keep_their_meaning(tmp_path):
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    args = "-c 1024 -np 2 -n 3 --chat-template-file own.jinja --threads=1"
    with Warmslot(tmp_path, {"args": args}) as warmslot:
        status = warmslot.status()
        assert (status["context"], len(status["servers"][0]["slots"]), status["exact_prompts"]) == (512, 2, True)
        usage = warmslot.ok("/v1/chat/completions", {"messages": [user("river")], "ignore_eos": True})["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (1, 3)


def test_a_server_is_replaced_when_its_runtime_folder_is_removed(tmp_path):
    with Warmslot(tmp_path, QUICK | {"slots": 1}) as warmslot:
        shutil.rmtree(Path(flag(warmslot.servers()[0], "--host")).parent)
        first, second = Conversation("first"), Conversation("second")
        first.ask(warmslot)
        second.ask(warmslot)
        assert first.is_warm(warmslot)
        assert (warmslot.status()["restarts"], warmslot.health()) == (1, 200)
