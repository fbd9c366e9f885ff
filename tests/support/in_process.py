"""Warmslot in the test's own event loop, on the fake server, so that a race can be staged step by step."""

import asyncio
import contextlib
import json
import sys

import aiohttp
import yaml

from benchmarks.support import fake_server, models
from benchmarks.support.serving import free_port
from warmslot.api.app import Api
from warmslot.config_loader import ConfigSource
from warmslot.engine.core import Engine
from warmslot.models.resources import open_resources
from warmslot.plugin_manager import discovery
from warmslot.service import Service


async def eventually(condition):
    """The limit only ends a test that has gone wrong."""
    async with asyncio.timeout(20):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return value


class InProcess:
    """The engine and the HTTP layer. `client` is pytest-aiohttp's, and `connect` makes it for an application."""

    def __init__(self, folder, connect, monkeypatch):
        self.folder = folder
        self.quirks = folder / "quirks"
        self.quirks.write_text("")
        self._connect = connect
        self._monkeypatch = monkeypatch
        self._running = contextlib.AsyncExitStack()
        self._bare_servers = contextlib.AsyncExitStack()
        monkeypatch.setenv("FAKE_QUIRKS_FILE", str(self.quirks))

    async def start(self, model=None, classes=(), **settings):
        """`classes` are plugins, which run in that order. `model` holds the keys of a model named `chat`."""
        named = {plugin.__name__: plugin for plugin in classes}
        find = discovery.find_plugin
        self._monkeypatch.setattr(
            discovery, "find_plugin", lambda name, path: (named[name], name) if name in named else find(name, path)
        )
        model = model or {}
        local = {} if "urls" in model else {"model": models.one_layer_model(), "slots": 2, "context": 2048}
        self.config = {"listen": "127.0.0.1:0", "llama_server": fake_server.program(self.folder), "state_dir": "state"}
        self.config |= {"models": {"chat": local | model}, "plugins": dict.fromkeys(named, True)} | settings
        await self._serve(self._source())
        return self

    async def _serve(self, source):
        """It starts and stops in the order of `Service`."""
        setup = source.load()
        self.engine = Engine(setup, await self._running.enter_async_context(open_resources(setup)))
        self._running.push_async_callback(self.engine.stop)
        self.client = await self._connect(Api(self.engine).app)
        self.url = str(self.client.make_url(""))
        self._running.push_async_callback(self.client.server.close)
        await self.engine.start(setup)
        self._running.push_async_callback(self.engine.drain)

    async def stop(self):
        async with asyncio.timeout(20):
            await self._running.aclose()

    async def close(self):
        async with self._bare_servers:
            await self.stop()

    async def reload(self, **settings):
        self.config |= settings
        await self.engine.reconfigure(self._source().load())

    async def bare_server(self):
        """The URL of a fake llama-server that Warmslot has not started."""
        port = free_port()
        process = await asyncio.create_subprocess_exec(sys.executable, fake_server.__file__, "--port", str(port))
        self._bare_servers.push_async_callback(process.wait)
        self._bare_servers.callback(process.kill)
        while True:
            with contextlib.suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return f"http://127.0.0.1:{port}"
            await asyncio.sleep(0.02)

    async def post(self, path, body, headers=None):
        async with self.client.post(path, json=body, headers=headers) as response:
            return response.status, await response.json()

    async def get(self, path, headers=None):
        async with self.client.get(path, headers=headers) as response:
            return response.status, await response.json()

    async def chat(self, *texts, headers=None, **fields):
        """The texts are the user's and the assistant's by turns."""
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return await self.post("/v1/chat/completions", {"messages": messages, "max_tokens": 2} | fields, headers)

    def send(self, *texts, **fields):
        """A chat that goes on while the test does. Cancelling it is the client leaving."""
        return asyncio.create_task(self.chat(*texts, **fields))

    @property
    def deployment(self):
        return self.engine.deployments["chat"]

    async def status(self):
        return (await self.get("/admin/status"))[1]["models"]["chat"]

    async def until(self, condition):
        """Until the model's status satisfies `condition`."""
        async with asyncio.timeout(20):
            while not condition(await self.status()):  # noqa: ASYNC110
                await asyncio.sleep(0.005)

    async def record(self, count):
        """The record of the request that was the `count`th to end. An earlier one's may come after it."""
        records = self.engine.request_log.recent

        def is_complete():
            return all(ctx.record in records for ctx in self.engine._running if ctx.outcome.done())

        return await eventually(lambda: len(records) >= count and is_complete() and records[count - 1])

    def _source(self):
        path = self.folder / "warmslot.yaml"
        path.write_text(yaml.safe_dump(json.loads(json.dumps(self.config, default=str)), sort_keys=False))
        return ConfigSource(path)


class WholeService(InProcess):
    """With what `Service` adds: its own listener, and following files as they change."""

    async def _serve(self, source):
        service = Service(source, source.load())
        running = asyncio.create_task(service.run())
        self._running.push_async_callback(asyncio.wait, [running])
        self._running.callback(service.stop)
        await eventually(lambda: service.ready.is_set() or running.done())
        if running.done():
            running.result()
        self.engine = service.engine
        self.url = service.url
        self.client = await self._running.enter_async_context(aiohttp.ClientSession(self.url))


def slot_states(status):
    return [slot["state"] for server in status["servers"] for slot in server["slots"]]
