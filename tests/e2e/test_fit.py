"""The context that a real server gets when memory is short."""

import pytest

from benchmarks.support import model_builders, models
from tests.support.in_process import eventually
from warmslot.launch.host import Host
from warmslot.platform.machine import Memory

NO_ROOM = "-t 1 --fit-target 99999999"


def long_model():
    """It takes 256 bytes a token."""
    geometry = model_builders.Geometry(context=2**20)
    return models.built("long-context.gguf", lambda path: model_builders.llama(models.full_model(), path, geometry))


async def start(serve, args, server=models.llama_server, **settings):
    return await serve(models={"chat": {"model": long_model(), "args": args}}, llama_server=server(), **settings)


async def listed_context(warmslot):
    return (await warmslot.get("/v1/models"))[1]["data"][0]["context_length"]


@pytest.mark.parametrize(("preset", "context"), [(None, 8192), ("agent", 32768)])
async def test_a_model_gets_its_floor_though_the_server_finds_no_room(serve, caplog, preset, context):
    caplog.set_level("INFO")
    warmslot = await start(serve, NO_ROOM, preset=preset)
    assert await listed_context(warmslot) == context
    assert f"Device: CPU\n  KV cache: {context // 4096} MB\n  Snapshots: up to " in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("server", [models.llama_server, models.conda_server])
async def test_the_floor_is_for_each_slot_of_a_divided_cache(serve, server):
    assert await listed_context(await start(serve, f"{NO_ROOM} -np 2", server)) == 8192


async def test_a_cgroup_cuts_the_context_which_then_outlasts_a_crash(serve, monkeypatch, caplog):
    limit = int(long_model().stat().st_size * 1.1 + 2**20) * 8 // 7
    monkeypatch.setattr(Host, "memory", lambda self: Memory(Memory.inspect().physical, limit))
    warmslot = await start(serve, "-t 1")
    context = await listed_context(warmslot)
    assert 3500 < context <= 4096
    assert f"The context is {context:,} tokens, as 8,192 would not fit" in caplog.text

    [server] = warmslot.deployment.servers
    server._command.argv.extend(["--fit-target", "1"])  # As if memory had come free.
    server.process.kill()
    await eventually(lambda: server.restarts and server.up)
    assert server.context == context
