"""Servers that freeze, hang or grow."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.support import fake_server, models
from benchmarks.support.serving import Warmslot, wait_for
from benchmarks.support.talk import ENDLESS, QUICK, Conversation, prose, slot_states, user
from tests.support.in_process import eventually
from warmslot.llamacpp import watchdog

IMPATIENT = QUICK | {"hang_seconds": 1}


def restarts(warmslot):
    return warmslot.status()["servers"][0]["restarts"]


def test_a_frozen_server_is_replaced_and_its_requests_are_retried_unseen(tmp_path):
    with Warmslot(tmp_path, IMPATIENT) as warmslot, ThreadPoolExecutor() as pool:
        whole = pool.submit(warmslot.ok, "/completion", {"prompt": "Go", **ENDLESS, "max_tokens": 200})
        stream = warmslot.events("/completion", {"prompt": "On", **ENDLESS})
        next(stream)
        wait_for(lambda: slot_states(warmslot) == ["decode"] * 2, "generation")
        warmslot.servers()[0].suspend()
        assert warmslot.chat([user("Anyone there?")])["choices"]
        assert whole.result()["tokens_predicted"] == 200
        assert list(stream)[-1]["error"]["code"] == "server_lost"
        assert restarts(warmslot) == 1


def test_a_hang_behind_a_healthy_health_route_is_found(tmp_path):
    """A save into a pipe that nobody reads blocks the inference loop, and nothing else."""
    hanger = """
import os
from warmslot.plugin import Plugin, hook

class Hanger(Plugin):
    @hook
    async def rewrite_request(self, request, model):
        if name := request.body.get("save_to"):
            await model.post("/slots/0?action=save", {"filename": name})
"""
    (tmp_path / "hanger.py").write_text(hanger)
    with Warmslot(tmp_path, IMPATIENT, plugins={"hanger": {"path": "hanger.py"}}) as warmslot:
        Conversation("before").ask(warmslot)
        (server,) = warmslot.servers()
        words = server.cmdline()
        os.mkfifo(pipe := f"{words[words.index('--slot-save-path') + 1]}/pipe")
        with ThreadPoolExecutor() as pool:
            pool.submit(warmslot.call, "/completion", {"prompt": "Hi", "n_predict": 1, "save_to": "pipe"})
            wait_for(lambda: "has made no progress" in warmslot.log, "the watchdog")
            os.remove(pipe)  # noqa: PTH107
        assert warmslot.chat([user("Anyone there?")])["choices"]
        assert warmslot.servers() != [server]


def test_a_slow_prefill_is_left_alone(tmp_path):
    with Warmslot(tmp_path, IMPATIENT | {"model": models.full_model(), "hang_seconds": 0.2}) as warmslot:
        for seed in range(2):
            assert warmslot.chat([user(prose(seed, 150))])["timings"]["prompt_n"] >= 150
        assert restarts(warmslot) == 0


def test_a_server_that_is_computing_gets_much_longer_but_not_for_ever(tmp_path):
    with Warmslot(tmp_path, QUICK | {"hang_seconds": 0.3}, llama_server=fake_server.program(tmp_path)) as warmslot:
        warmslot.chat([user(prose(0, 20))])
        assert warmslot.chat([user("Hi")], fake_compute=2.5)["choices"]
        assert restarts(warmslot) == 0
        warmslot.settle()  # The fake spins with all its routes, and a rendering that it held up would be waited for.
        spinning = warmslot.events("/completion", {"prompt": "Hi", "n_predict": 1, "fake_compute": 200})
        with ThreadPoolExecutor() as pool:
            pool.submit(list, spinning)
            wait_for(lambda: "has made no progress" in warmslot.log, "the watchdog", 120)
            warmslot.process.terminate()


def test_time_in_which_both_were_stopped_does_not_count(tmp_path):
    with Warmslot(tmp_path, QUICK | {"hang_seconds": 0.5}, llama_server=fake_server.program(tmp_path)) as warmslot:
        warmslot.chat([user(prose(0, 20))])
        warmslot.settle()
        both = [psutil.Process(warmslot.process.pid), *warmslot.servers()]
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(warmslot.chat, [user("Hi")], fake_batch=3.5)
            wait_for(lambda: "prefill" in slot_states(warmslot), "the prefill")
            for process in both:
                process.suspend()
            time.sleep(2.5)
            for process in both:
                process.resume()
            assert answer.result()["choices"]
        assert restarts(warmslot) == 0


@pytest.mark.parametrize("hold", ["fake_launch", "fake_compute"], ids=["before-its-prompt", "after-its-prompt"])
async def test_a_held_server_is_unhealthy_and_is_replaced_once_its_client_leaves(serve, monkeypatch, caplog, hold):
    monkeypatch.setattr(watchdog, "HELD_SECONDS", 0.2)
    warmslot = await serve({"hang_seconds": 2})
    (server,) = warmslot.deployment.servers
    leaving = warmslot.send("Hi", **{hold: 600})
    await warmslot.until(lambda status: not status["servers"][0]["up"])
    assert ((await warmslot.get("/health"))[0], server.restarts) == (503, 0)
    leaving.cancel()
    assert (await warmslot.chat("Anyone there?"))[0] == 200
    assert ((await warmslot.get("/health"))[0], server.restarts) == (200, 1)
    assert "for a client that has left" in caplog.text


async def test_a_long_batch_is_left_to_end_though_its_client_has_left(serve, monkeypatch):
    monkeypatch.setattr(watchdog, "HELD_SECONDS", 0.2)
    warmslot = await serve({"hang_seconds": 0.4})
    leaving = warmslot.send("Hi", fake_batch=2)
    await warmslot.until(lambda status: status["in_flight"] and status["servers"][0]["slots"][1]["state"] == "prefill")
    leaving.cancel()
    assert (await warmslot.record(1)).status == 499
    assert (await warmslot.status())["restarts"] == 0


async def test_a_server_that_renders_for_a_client_who_has_left_is_replaced(serve, monkeypatch):
    monkeypatch.setattr(watchdog, "HELD_SECONDS", 0.2)
    warmslot = await serve({"hang_seconds": 2})
    (server,) = warmslot.deployment.servers
    idle = server.process.usage().cpu_seconds
    leaving = warmslot.send("Hi", fake_render=600)
    await eventually(lambda: server.process.usage().cpu_seconds > 0.2 + idle and server.client.renderings)
    leaving.cancel()
    await eventually(lambda: server.restarts)
    assert (await warmslot.chat("Hi"))[0] == 200


def test_a_server_above_its_memory_limit_is_replaced(tmp_path):
    with Warmslot(tmp_path, IMPATIENT | {"max_memory": "1MB"}) as warmslot:
        wait_for(lambda: restarts(warmslot), "a restart")
        assert "above `max_memory`" in warmslot.log


def test_a_request_that_crashes_the_server_is_not_replayed_for_ever(tmp_path):
    # With its end tokens barred, a finished grammar leaves the server no token to choose, and build 9222 aborts.
    barred = [[token, False] for token in range(17)]
    killer = {"prompt": "Go", "grammar": 'root ::= "a"', "logit_bias": barred, "n_predict": 5}
    with Warmslot(tmp_path, QUICK, llama_server=models.conda_server()) as warmslot:
        statuses = [warmslot.call("/completion", killer)[0] for _ in range(4)]
        assert statuses == [502, 422, 422, 422]
        assert warmslot.chat([user("Hello")])["choices"]
        assert restarts(warmslot) == 3
