"""The routes that only turn text into tokens or a prompt, and so touch no slot."""

from typing import Any

from warmslot.api.dialects.openai import Chat
from warmslot.backends.local.backend import LocalBackend
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UnknownTokenError, UpstreamError
from warmslot.plugin import JSON, Request
from warmslot.prompts.media import PUBLIC_MARKER, Media
from warmslot.prompts.model import LoadedModel
from warmslot.scheduler.media import TAG
from warmslot.validation.chat import check_prompt, check_size
from warmslot.validation.fields import expect, invalid, optional


async def tokenize(engine: Engine, body: JSON, _origin: Request) -> Any:
    content = body.get("content", "")
    check_prompt(content if isinstance(content, list) else expect(content, str, "content"), "content")
    check_size(content, "content")
    switches = {name: optional(body, name, bool) for name in ("add_special", "parse_special", "with_pieces")}
    given = {name: value for name, value in switches.items() if value is not None}
    return await _post(engine, body, "/tokenize", {"content": content, **given})


async def detokenize(engine: Engine, body: JSON, _origin: Request) -> Any:
    tokens = optional(body, "tokens", list, [])
    check_size(tokens, "tokens")
    if not all(type(token) is int and 0 <= token < 2**31 for token in tokens):
        raise invalid("tokens", "may hold only token ids")
    return await _post(engine, body, "/detokenize", {"tokens": tokens})


async def apply_template(engine: Engine, body: JSON, origin: Request) -> Any:
    """The template's own text. No plugin sees the request."""
    request = Chat(body, origin).requests[0]
    async with engine.using(request.model) as backend:
        return {"prompt": TAG.sub(PUBLIC_MARKER, await backend.model.render(request.body))}


async def count_tokens(engine: Engine, request: Request) -> int:
    """The length of the prompt that a request would get, even if the context can't hold it."""
    async with engine.using(request.model) as backend:
        model = backend.model
        request.requested_model, request.model = request.model, model.name
        try:
            correction = 0
            if isinstance(backend, LocalBackend):
                await backend.hooks.run("rewrite_request", request=request, model=model)
                correction = await _media_correction(backend.model, request)
            return await model.count_tokens(request, await model.prompt(request)) + correction
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return int(error.details["n_prompt_tokens"])


async def _media_correction(model: LoadedModel, request: Request) -> int:
    """Our count of new media is a guess. A server that can count a chat without a slot shows how far off it is."""
    if not Media.of(request.body).tags:
        return 0
    ours = await model.count_tokens(request, await model.renderer.own_prompt(request))
    try:
        return int((await model.post("/v1/chat/completions/input_tokens", request.body))["input_tokens"]) - ours
    except UpstreamError as error:
        if error.status != 404:
            raise
        return 0


async def _post(engine: Engine, given: JSON, path: str, body: JSON) -> Any:
    async with engine.using(optional(given, "model", str)) as backend:
        try:
            return await backend.model.post(path, body)
        except UnknownTokenError:
            raise RequestError("A token id is not in the model's vocabulary.", code="invalid_value") from None
