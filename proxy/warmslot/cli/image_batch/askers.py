"""Who answers: a Warmslot that is running, or models started for this command."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import orjson

from warmslot.config_loader import ResolvedConfig
from warmslot.engine.core import Engine
from warmslot.errors import RequestError, SetupError
from warmslot.llamacpp.layout import DEFAULT_SLOTS
from warmslot.models.resources import open_resources
from warmslot.plugin import JSON, Message, Request
from warmslot.provision import has_projector

STOP_SECONDS = 2


@dataclass(frozen=True)
class Asker:
    slots: int

    ask: Callable[[Message], Awaitable[JSON]]
    """Gives the fields of a result, or raises `RequestError`."""


@contextlib.asynccontextmanager
async def running(url: str, key: str | None, model: str | None, max_tokens: int) -> AsyncIterator[Asker]:
    base = url.rstrip("/").removesuffix("/v1")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def call(path: str, body: JSON | None = None) -> Any:
        method, data = ("POST", orjson.dumps(body)) if body else ("GET", None)
        try:
            async with session.request(method, base + path, data=data) as response:
                status = response.status
                answer = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise SetupError(f"No Warmslot answers at {url}. Start one, or give --url, --config or --model.") from None
        except aiohttp.ClientError:
            raise RequestError("The connection broke off.", status=502, code="server_lost") from None
        return _parsed(status, answer, url)

    async def ask(question: Message) -> JSON:
        body = {"model": model, "messages": [question], "max_tokens": max_tokens, "temperature": 0}
        answer = await call("/v1/chat/completions", body)
        choice = answer["choices"][0]
        usage = answer["usage"]
        text = choice["message"]["content"]
        counts = (usage["prompt_tokens"], usage["completion_tokens"])
        return _result(answer["model"], text, choice["finish_reason"], *counts)

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_connect=10)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        slots = 0
        with contextlib.suppress(RequestError):
            slots = _most_slots(await call("/admin/status"))
        yield Asker(slots or DEFAULT_SLOTS, ask)


@contextlib.asynccontextmanager
async def started(setup: ResolvedConfig, model: str | None, max_tokens: int) -> AsyncIterator[Asker]:
    setup, name = _for_one_run(setup, model)

    async def ask(question: Message) -> JSON:
        request = Request(body={"messages": [question], "temperature": 0}, model=name, max_tokens=max_tokens)
        reply = await engine.answer(request)
        return _result(request.model, reply.content, reply.finish_reason, reply.prompt_tokens, reply.generated_tokens)

    async with open_resources(setup) as resources:
        engine = Engine(setup, resources)
        try:
            await engine.start(setup)
            yield Asker(max(deployment.slots for deployment in engine.deployments.values()), ask)
        finally:
            # After Ctrl-C there is no reason to wait for an image that is being encoded.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(engine.stop(), STOP_SECONDS)


def _for_one_run(setup: ResolvedConfig, model: str | None) -> tuple[ResolvedConfig, str]:
    """Only the model that will answer, where that is plain, and no cache: no image is asked about twice."""
    config = setup.config
    if not config.models:
        raise SetupError("There is no model to ask. Name one with --model, or put one in `models_dir`.")
    seeing = [name for name, one in config.models.items() if has_projector(one.model or "", one.mmproj)]
    name = model or config.default_model or next(iter(config.models))
    if not model and seeing and name not in seeing:
        name = seeing[0]
    changes: JSON = {"cache": config.cache.model_copy(update={"disk": 0, "memory": 0})}
    if name in seeing:
        changes |= {"models": {name: config.models[name]}, "default_model": None}
    return replace(setup, config=config.model_copy(update=changes)), name


def _result(model: str, text: str | None, finish_reason: str | None, prompt: int, generated: int) -> JSON:
    counts = {"prompt_tokens": prompt, "completion_tokens": generated}
    return {"model": model, "text": (text or "").strip(), "finish_reason": finish_reason, **counts}


def _parsed(status: int, answer: bytes, url: str) -> Any:
    try:
        body = orjson.loads(answer)
        if status == 200:
            return body
        message = str(body["error"]["message"])
        code = body["error"].get("code")
    except (ValueError, KeyError, TypeError):
        message = f"{url} answered with status {status}, and not as Warmslot does."
        code = None
    raise RequestError(message, status=status, code=code)


def _most_slots(status: JSON) -> int:
    models = status.get("models", {}).values()
    return max((sum(len(server.get("slots", ())) for server in one.get("servers", ())) for one in models), default=0)
