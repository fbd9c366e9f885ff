"""Who answers: a Warmslot that is running, or models started for this command."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace

from warmslot.config_loader import ResolvedConfig
from warmslot.engine.core import Engine
from warmslot.errors import SetupError
from warmslot.llamacpp.client import Client
from warmslot.llamacpp.errors import ServerLostError, UnreachableError, UpstreamError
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
    client = Client(url.rstrip("/").removesuffix("/v1"), key)
    absent = SetupError(f"No Warmslot answers at {url}. Start one, or give --url, --config or --model.")

    async def ask(question: Message) -> JSON:
        body = {"model": model, "messages": [question], "max_tokens": max_tokens, "temperature": 0}
        try:
            answer = await client.post("/v1/chat/completions", body)
        except UnreachableError:
            raise absent from None
        choice = answer["choices"][0]
        usage = answer["usage"]
        text = choice["message"]["content"]
        counts = (usage["prompt_tokens"], usage["completion_tokens"])
        return _result(answer["model"], text, choice["finish_reason"], *counts)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        try:
            slots = _most_slots(await client.get("/admin/status"))
        except ServerLostError:
            raise absent from None
        except UpstreamError:  # The key need not be an admin's.
            slots = 0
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
    name = config.own_name(model)
    if not (name and config.models):
        raise SetupError("There is no model to ask. Name one with --model, or put one in `models_dir`.")
    seeing = [name for name, one in config.models.items() if has_projector(one.model or "", one.mmproj)]
    if not model and seeing and name not in seeing:
        name = seeing[0]
    changes: JSON = {"cache": config.cache.model_copy(update={"disk": 0, "memory": 0, "shared": None})}
    if name in seeing:
        changes |= {"models": {name: config.models[name]}, "default_model": None}
    return replace(setup, config=config.model_copy(update=changes)), name


def _result(model: str, text: str | None, finish_reason: str | None, prompt: int, generated: int) -> JSON:
    counts = {"prompt_tokens": prompt, "completion_tokens": generated}
    return {"model": model, "text": (text or "").strip(), "finish_reason": finish_reason, **counts}


def _most_slots(status: JSON) -> int:
    models = status.get("models", {}).values()
    return max((sum(len(server.get("slots", ())) for server in one.get("servers", ())) for one in models), default=0)
