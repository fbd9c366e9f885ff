"""Listing, loading, unloading and pulling models, as llama-server's and Ollama's clients do."""

import asyncio
import json

import ollama
import pytest

from benchmarks.support import models
from tests.support.in_process import eventually
from warmslot.config.flag_keys import FlagKeys
from warmslot.errors import SetupError
from warmslot.llamacpp.binary import build_in
from warmslot.observability.server_metrics import Scrape, merged
from warmslot_plugins.ollama import pulling

ANN = {"Authorization": "Bearer ann"}
BOSS = {"Authorization": "Bearer boss"}


async def statuses(warmslot):
    _, listed = await warmslot.get("/models", ANN)
    return {one["id"]: one["status"]["value"] for one in listed["data"]}


async def test_any_key_loads_a_model_and_only_an_admin_unloads_it(serve):
    flags = "--tags b,a --no-slots --no-ui"
    entry = {"model": models.one_layer_model(), "slots": 1, "context": 512, "preload": False, "args": flags}
    keys = ["ann", {"key": "boss", "admin": True}]
    warmslot = await serve(models={"one": entry, "two": entry}, api_keys=keys, max_loaded_models=1)
    _, props = await warmslot.get("/props", ANN)
    assert (props["role"], props["max_instances"], props["default_generation_settings"]["n_ctx"]) == ("router", 1, 512)
    assert props["build_info"].startswith("b1-")
    assert (await warmslot.get("/props?model=two&autoload=false", ANN))[0] == 400
    assert await statuses(warmslot) == {"one": "unloaded", "two": "unloaded"}

    async with warmslot.client.get("/models/sse", headers=ANN) as feed:
        assert await warmslot.post("/models/load", {"model": "two"}, ANN) == (200, {"success": True})
        async for line in feed.content:
            if line.strip() and (told := json.loads(line[6:]))["data"]["status"] == "loaded":
                break
    assert (told["model"], told["event"]) == ("two", "status_change")
    assert (await warmslot.post("/models/unload", {"model": "two"}, ANN))[0] == 403
    assert await statuses(warmslot) == {"one": "unloaded", "two": "loaded"}
    assert await warmslot.post("/models/unload", {"model": "two"}, BOSS) == (200, {"success": True})
    assert await statuses(warmslot) == {"one": "unloaded", "two": "unloaded"}
    _, two = await warmslot.get("/v1/models/two", ANN)
    assert (two["owned_by"], two["tags"]) == ("llamacpp", ["a", "b"])

    assert (await warmslot.get("/props?model=two", ANN))[1]["endpoint_slots"] is False
    assert [(await warmslot.get(path, BOSS))[0] for path in ("/slots", "/", "/index.html")] == [501, 404, 404]


async def test_polling_neither_keeps_a_model_awake_nor_wakes_it(serve):
    warmslot = await serve({"unload_after": 0.2})
    async with asyncio.timeout(20):
        while not (props := (await warmslot.get("/props"))[1])["is_sleeping"]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    assert (props["total_slots"], props["build_info"], "role" in props) == (2, "b1-fake", False)
    assert [slot["is_processing"] for slot in (await warmslot.get("/slots"))[1]] == [False, False]
    assert (warmslot.deployment.events["load"], warmslot.deployment.local) == (1, None)

    chats = [warmslot.send(text, max_tokens=999, fake_pause=0.05) for text in "ab"]
    await warmslot.until(lambda model: model["loaded"] and all(s["generated"] for s in model["servers"][0]["slots"]))
    assert (await warmslot.get("/props"))[1]["is_sleeping"] is False
    assert (await warmslot.get("/slots?fail_on_no_slot=1"))[0] == 503
    for chat in chats:
        chat.cancel()


async def test_only_what_is_served_is_pulled_or_loaded(serve, monkeypatch):
    warmslot = await serve({"preload": False})
    client = ollama.AsyncClient(warmslot.url, trust_env=False)
    for path in ("/models", "/models/load", "/models/unload", "/api/pull"):
        assert (await warmslot.post(path, {"model": "org/other"}))[0] == 404
    assert (await client.pull("chat:latest")).status == "success"
    assert [line.status async for line in await client.pull("chat", stream=True)] == ["success"]
    assert not warmslot.deployment.events["load"]

    async def fail_late():
        await eventually(lambda: lines)
        _, model = await warmslot.get("/v1/models/chat")
        statuses.append(model["status"]["value"])
        raise SetupError("The disk is full.")

    async def follow():
        async for line in await client.pull("chat", stream=True):
            lines.append(line.status)

    lines = []
    statuses = []
    monkeypatch.setattr(type(warmslot.deployment), "is_prepared", False)
    monkeypatch.setattr(pulling, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(warmslot.deployment, "prepare", fail_late)
    with pytest.raises(ollama.ResponseError, match="disk is full"):
        await follow()
    assert set(lines) == set(statuses) == {"downloading"}


async def test_localhost_means_each_spelling_of_it(serve):
    origins = FlagKeys.parse(["--cors-origins", "localhost"]).shared["cors_origins"]
    warmslot = await serve({"preload": False}, cors_origins=origins)
    local = ["http://localhost:5173", "http://127.0.0.1:5173", "http://[::1]:5173", "https://[::1]"]
    for origin in (*local, "http://localhost.example", "http://127.0.0.1.example:80", "http://1:80"):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        async with warmslot.client.options("/completion", headers=headers) as response:
            assert response.headers.get("Access-Control-Allow-Origin") == (origin if origin in local else None)


def test_several_servers_series_are_described_once_and_show_our_queue():
    text = '# TYPE llamacpp:requests_deferred gauge\nllamacpp:requests_deferred 0\nllamacpp:drafts{position="0"} 7\n'
    assert merged([Scrape(text, {"model": 'a"'}, 3), Scrape(text, {"model": "b"}, 0)]).decode().splitlines() == [
        "# TYPE llamacpp:requests_deferred gauge",
        r'llamacpp:requests_deferred{model="a\""} 3',
        'llamacpp:requests_deferred{model="b"} 0',
        r'llamacpp:drafts{model="a\"",position="0"} 7',
        'llamacpp:drafts{model="b",position="0"} 7',
    ]


@pytest.mark.parametrize("answer", ["version: 0.7.0 (build 11669, commit 4e2f)", "version: 11669 (4e2f)"])
def test_a_build_is_read_from_either_form_of_its_version(answer):
    assert build_in(f"ggml_cuda_init: found 1 CUDA devices\n{answer}\nbuilt with GNU") == "b11669-4e2f"


async def test_a_model_whose_server_is_down_is_not_listed_as_loaded(serve, monkeypatch):
    warmslot = await serve()
    [server] = warmslot.deployment.servers
    may_start = asyncio.Event()
    launch = server._launch

    async def launch_later():
        await may_start.wait()
        await launch()

    monkeypatch.setattr(server, "_launch", launch_later)
    server.process.kill()
    await eventually(lambda: not server.up)
    assert (await warmslot.get("/v1/models/chat"))[1]["status"] == {"value": "unloaded", "failed": True, "exit_code": 1}
    may_start.set()
    await eventually(lambda: server.up)
    assert await statuses(warmslot) == {"chat": "loaded"}
