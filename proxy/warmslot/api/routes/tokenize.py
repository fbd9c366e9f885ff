"""The routes that only turn text into tokens or a prompt, and so touch no slot."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from warmslot.api.call import HttpCall
from warmslot.api.dialects.messages import Messages
from warmslot.api.dialects.openai import Chat
from warmslot.api.uploads import UPLOAD
from warmslot.errors import RequestError
from warmslot.llamacpp.errors import UnknownTokenError, UpstreamError
from warmslot.models.registry import AnyBackend
from warmslot.plugin import JSON, Dialect, Request, Route
from warmslot.plugin_manager.hook_runner import is_built_in
from warmslot.prefix.media import TAG
from warmslot.prompts.media import PUBLIC_MARKER, Media, refuse_urls
from warmslot.prompts.model import ServedModel
from warmslot.slots.backend import LocalBackend
from warmslot.validation.options import take_options
from warmslot.validation.raw import DetokenizeBody, TokenizeBody


async def input_tokens(dialect: Callable[[], Dialect], call: HttpCall) -> JSON:
    return {"object": "response.input_tokens", "input_tokens": await _count_tokens(call, dialect())}


async def _message_tokens(call: HttpCall) -> JSON:
    return {"input_tokens": await _count_tokens(call, Messages())}


async def _tokenize(call: HttpCall) -> Any:
    body = await call.http[UPLOAD].work(TokenizeBody.read, await call.json())
    switches = body.model_dump(include={"add_special", "parse_special", "with_pieces"})
    request = _raw_request(call, body.model, body.content)
    async with _previewing(call, request) as backend:
        return await _post(backend.model, "/tokenize", {"content": request.body["prompt"], **switches})


async def _detokenize(call: HttpCall) -> Any:
    body = await call.http[UPLOAD].work(DetokenizeBody.read, await call.json())
    async with _previewing(call, _raw_request(call, body.model, body.tokens)) as backend:
        return await _post(backend.model, "/detokenize", {"tokens": body.tokens})


async def _apply_template(call: HttpCall) -> Any:
    """The template's own text, with none of the built-in plugins' changes."""
    request = (await call.requests_in(Chat()))[0]
    async with _previewing(call, request) as backend:
        await _apply_rules(request, backend.model)
        return {"prompt": TAG.sub(PUBLIC_MARKER, await backend.model.render(request.body))}


async def _count_tokens(call: HttpCall, dialect: Dialect) -> int:
    """The length of the prompt that a request would get, even if the context can't hold it."""
    request = (await call.requests_in(dialect))[0]
    async with _previewing(call, request) as backend:
        model = backend.model
        try:
            correction = 0
            if isinstance(backend, LocalBackend):
                await model.hooks.run("rewrite_request", take_options, request=request, model=model)
                correction = await _media_correction(backend.model, request)
            else:
                await _apply_rules(request, model)
            return await model.count_tokens(request, await model.repaired_prompt(request)) + correction
        except RequestError as error:
            if "n_prompt_tokens" not in error.details:
                raise
            return int(error.details["n_prompt_tokens"])


async def _apply_rules(request: Request, model: ServedModel) -> None:
    rules = model.hooks.only(lambda plugin: not is_built_in(plugin))
    await rules.run("rewrite_request", take_options, request=request, model=model)


async def _media_correction(model: ServedModel, request: Request) -> int:
    """Our count of new media is a guess. A server that can count a chat without a slot shows how far off it is."""
    if not Media.of(request.body).tags:
        return 0
    refuse_urls(request)
    ours = await model.count_tokens(request, await model.renderer.own_prompt(request))
    try:
        return int((await model.post("/v1/chat/completions/input_tokens", request.body))["input_tokens"]) - ours
    except UpstreamError as error:
        if error.status != 404:
            raise
        return 0


def _previewing(call: HttpCall, request: Request) -> AbstractAsyncContextManager[AnyBackend]:
    call.promise_json()  # The model may have to be loaded.
    return call.engine.previewing(request)


def _raw_request(call: HttpCall, model: str, prompt: Any) -> Request:
    """Plugins see what is to be tokenized as the prompt of a raw completion."""
    return replace(call.origin(), kind="completion", body={"prompt": prompt}, model=model)


async def _post(model: ServedModel, path: str, body: JSON) -> Any:
    try:
        return await model.post(path, body)
    except UnknownTokenError:
        raise RequestError("A token id is not in the model's vocabulary.", code="invalid_value") from None


ROUTES = [
    Route("POST", "/tokenize", _tokenize),
    Route("POST", "/detokenize", _detokenize),
    Route("POST", "/apply-template", _apply_template),
    Route("POST", "/v1/messages/count_tokens", _message_tokens),
]
