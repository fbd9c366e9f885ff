"""Warmslot in the test's own event loop, on the fake server, so that a race can be staged step by step."""

import asyncio
import contextlib
import json
import sys

import aiohttp
import yaml

from benchmarks.support import fake_server, models
from benchmarks.support.serving import free_port
from warmslot.config_loader import ConfigSource
from warmslot.plugin_manager import discovery
from warmslot.service import Service


async def eventually(condition):
    """The limit only ends a test that has gone wrong."""
    async with asyncio.timeout(20):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return value


class InProcess:
    def __init__(self, folder, stack, monkeypatch):
        self.folder, self._stack, self._monkeypatch = folder, stack, monkeypatch
        self.quirks = folder / "quirks"
        self.quirks.write_text("")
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
        self.service = Service(self._source(), self._source().load())
        self.running = asyncio.create_task(self.service.run())
        self._stack.push_async_callback(self.stop)
        await eventually(lambda: self.service.ready.is_set() or self.running.done())
        if self.running.done():
            self.running.result()
        self.engine = self.service.engine
        self.session = await self._stack.enter_async_context(aiohttp.ClientSession(self.service.url))
        return self

    async def stop(self):
        self.service.stop()
        async with asyncio.timeout(20):
            await asyncio.wait([self.running])

    async def reload(self, **settings):
        self.config |= settings
        await self.engine.reconfigure(self._source().load())

    async def bare_server(self):
        """The URL of a fake llama-server that Warmslot has not started."""
        port = free_port()
        process = await asyncio.create_subprocess_exec(sys.executable, fake_server.__file__, "--port", str(port))
        self._stack.push_async_callback(process.wait)
        self._stack.callback(process.kill)
        while True:
            with contextlib.suppress(OSError):
                (await asyncio.open_connection("127.0.0.1", port))[1].close()
                return f"http://127.0.0.1:{port}"
            await asyncio.sleep(0.02)

    async def post(self, path, body, headers=None):
        async with self.session.post(path, json=body, headers=headers) as response:
            return response.status, await response.json()

    async def get(self, path, headers=None):
        async with self.session.get(path, headers=headers) as response:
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
        """The record of the request that was the `count`th to end."""
        records = self.engine.request_log.recent
        return await eventually(lambda: len(records) >= count and records[count - 1])

    def _source(self):
        path = self.folder / "warmslot.yaml"
        text = yaml.safe_dump(json.loads(json.dumps(self.config, default=str)), sort_keys=False)
        # A reload by the test goes to another file, so that the service does not notice it too.
        path = path.with_name("reloaded.yaml") if hasattr(self, "engine") else path
        path.write_text(text)
        return ConfigSource(path)


def slot_states(status):
    return [slot["state"] for server in status["servers"] for slot in server["slots"]]
