"""Servers that are slow with our own call, or can't be reached."""

import os
import shutil
import signal
import socket

from benchmarks.support import models
from tests.support.in_process import eventually
from warmslot.llamacpp import supervisor, watchdog
from warmslot.models import loader


async def test_a_slow_rendering_is_waited_for_both_times(serve, monkeypatch):
    monkeypatch.setattr(watchdog, "BUSY_PATIENCE", 0)
    monkeypatch.setattr(watchdog, "BUSY_CPU_SHARE", 0.02)
    warmslot = await serve()
    await warmslot.chat("Hi")
    await warmslot.record(1)
    (server,) = warmslot.deployment.servers
    dog = watchdog.Watchdog(server, watchdog.Workload, max_memory=None)
    dog._hang_seconds = 0.2
    warmslot.deployment.local._monitor._tasks.spawn(dog.run())
    assert (await warmslot.chat("Hi", fake_render=0.6, fake_compute=0.6))[0] == 200
    assert server.restarts == 0


async def test_a_server_that_can_not_be_reached_is_replaced_unseen(serve, monkeypatch):
    monkeypatch.setattr(supervisor, "REFUSAL_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "FIRST_BACKOFF", 0.01)
    warmslot = await serve()
    (server,) = warmslot.deployment.servers
    runtime = server.socket.parent
    shutil.rmtree(runtime)
    assert (await warmslot.get("/health"))[0] == 503
    assert (await warmslot.chat("Hi"))[0] == 200
    assert {path.suffix or path.name for path in runtime.iterdir()} == {".sock", ".jinja", "slots"}

    server.socket.unlink()
    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(str(server.socket))
        assert (await warmslot.chat("Hi"))[0] == 200
    assert (server.restarts, (await warmslot.get("/health"))[0]) == (2, 200)


async def test_a_server_that_freezes_while_idle_is_found(serve):
    warmslot = await serve({"hang_seconds": 0.4})
    (server,) = warmslot.deployment.servers
    os.killpg(server.process.pid, signal.SIGSTOP)
    await eventually(lambda: not server.up)
    assert (await warmslot.get("/health"))[1]["error"]["code"] == "model_unavailable"


async def test_health_is_503_while_nothing_loads_and_recovers_with_no_request(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "FAILURE_SECONDS", 0)
    (model := tmp_path / "chat.gguf").symlink_to(models.one_layer_model())
    warmslot = await serve({"model": model})
    await warmslot.post("/admin/unload", {})
    assert (await warmslot.get("/health"))[0] == 200
    model.unlink()
    assert (await warmslot.chat("Hi"))[0] == 503
    model.symlink_to(models.one_layer_model())
    assert (await warmslot.get("/health"))[0] == 503
    await eventually(lambda: warmslot.deployment.servers)
    assert (await warmslot.get("/health"))[0] == 200


async def test_a_server_whose_device_has_failed_is_replaced(serve):
    warmslot = await serve({"hang_seconds": 2})
    (server,) = warmslot.deployment.servers
    await warmslot.chat("Hi", fake_error="Something else.")
    assert not server.client.has_compute_error
    assert (await warmslot.chat("Hi", fake_error="Compute error."))[0] == 500
    await eventually(lambda: server.restarts and server.up)
    assert (await warmslot.chat("Hi"))[0] == 200
