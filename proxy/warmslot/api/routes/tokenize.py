"""The routes that only turn text into tokens or a prompt, and so touch no slot."""

from collections.abc import Callable
from typing import Any

from warmslot.api.call import HttpCall
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.openai import Chat
from warmslot.backends.local.backend import LocalBackend
from warmslot.engine.core import Engine
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UnknownTokenError, UpstreamError
from warmslot.plugin import JSON, Dialect, Request, Route
from warmslot.prompts.media import PUBLIC_MARKER, Media
from warmslot.prompts.model import ServedModel
from warmslot.scheduler.media import TAG
from warmslot.validation.chat import check_prompt, check_size
from warmslot.validation.fields import expect, invalid, optional
from warmslot.validation.options import take_options


async def input_tokens(dialect: Callable[[], Dialect], call: HttpCall) -> JSON:
    return {"object": "response.input_tokens", "input_tokens": await _count_tokens(call, dialect())}


async def _message_tokens(call: HttpCall) -> JSON:
    return {"input_tokens": await _count_tokens(call, Messages())}


async def _tokenize(call: HttpCall) -> Any:
    body = await call.json()
    content = body.get("content", "")
    check_prompt(content if isinstance(content, list) else expect(content, str, "content"), "content")
    check_size(content, "content")
    switches = {name: optional(body, name, bool) for name in ("add_special", "parse_special", "with_pieces")}
    given = {name: value for name, value in switches.items() if value is not None}
    return await _post(call.engine, body, "/tokenize", {"content": content, **given})


async def _detokenize(call: HttpCall) -> Any:
    body = await call.json()
    tokens = optional(body, "tokens", list, [])
    check_size(tokens, "tokens")
    if not all(type(token) is int and 0 <= token < 2**31 for token in tokens):
        raise invalid("tokens", "may hold only token ids")
    return await _post(call.engine, body, "/detokenize", {"tokens": tokens})


async def _apply_template(call: HttpCall) -> Any:
    """The template's own text. No plugin sees the request."""
    request = (await call.requests_in(Chat()))[0]
    async with call.engine.using(request.model) as backend:
        return {"prompt": TAG.sub(PUBLIC_MARKER, await backend.model.render(request.body))}


async def _count_tokens(call: HttpCall, dialect: Dialect) -> int:
    """The length of the prompt that a request would get, even if the context can't hold it."""
    request = (await call.requests_in(dialect))[0]
    async with call.engine.using(request.model) as backend:
        model = backend.model
        request.requested_model, request.model = request.model, model.name
        try:
            correction = 0
            if isinstance(backend, LocalBackend):
                await model.hooks.run("rewrite_request", take_options, request=request, model=model)
                correction = await _media_correction(backend.model, request)
            return await model.count_tokens(request, await model.repaired_prompt(request)) + correction
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return int(error.details["n_prompt_tokens"])


async def _media_correction(model: ServedModel, request: Request) -> int:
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


ROUTES = [
    Route("POST", "/tokenize", _tokenize),
    Route("POST", "/detokenize", _detokenize),
    Route("POST", "/apply-template", _apply_template),
    Route("POST", "/v1/messages/count_tokens", _message_tokens),
]
