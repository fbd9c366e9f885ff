"""The chats and embeddings that a hook asks for while it serves a request."""

import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from warmslot.errors import RequestError
from warmslot.models.deployment import Deployment
from warmslot.models.local import LocalDeployment
from warmslot.models.registry import ModelRegistry
from warmslot.pipeline.context import Endpoint, RequestContext
from warmslot.pipeline.stay import Stay
from warmslot.plugin import Reply, Request
from warmslot.validation.choices import copy_of, fan_out
from warmslot.validation.raw import EmbeddingBody


class InnerCalls:
    """They are the caller's in scope and usage. They pass no rate limit, as the call that they serve has."""

    def __init__(self, registry: ModelRegistry, answer: Callable[[Request, Endpoint], Awaitable[Reply]]) -> None:
        self._registry = registry
        self._answer = answer
        self._holders: dict[str, tuple[RequestContext, Stay | None]] = {}
        """The requests that keep a model loaded, by their ids."""

    @contextlib.contextmanager
    def holding(self, ctx: RequestContext, stay: Stay | None = None) -> Iterator[None]:
        """Around a request's use of its model. With no `stay`, it can't let go of that."""
        self._holders[ctx.record.id] = ctx, stay
        try:
            yield
        finally:
            self._holders.pop(ctx.record.id, None)

    async def ask(self, plugin: object, outer: Request, wanted: Request) -> Reply:
        """It implements `Request.inner_call`."""
        is_chat = wanted.kind == "chat"
        deployment = self._registry.named(wanted.model or (outer.model if is_chat else self._embedding_model()))
        request = replace(
            copy_of(wanted),
            model=deployment.name,
            id=f"{outer.id}-{secrets.token_hex(4)}",
            scope=outer.scope,
            caller=outer.caller,
            headers=outer.headers,
            stored_conversation=outer.stored_conversation,
            is_confidential=outer.is_confidential,
            made_by=(*outer.made_by, type(plugin)),
        )
        request = _as_chat(request) if is_chat else _as_embedding(request, deployment)
        ctx, stay = self._holders.get(outer.id, (None, None))
        if ctx and not (ctx.outcome.done() or (stay and stay.is_loose)):
            self._check_room(outer, deployment)
        async with stay.away() if stay else contextlib.nullcontext():
            return await self._answer(request, Endpoint.CHAT if is_chat else Endpoint.EMBEDDINGS)

    def _embedding_model(self) -> str:
        for name, deployment in self._registry.deployments.items():
            if "embeddings" in deployment.card.outputs:
                return name
        message = "A plugin needs an embedding model, and none is known to be one. Have the plugin name it."
        raise RequestError(message, status=500, code="plugin_error")

    def _check_room(self, outer: Request, deployment: Deployment) -> None:
        """Or else the model would wait for the room of one that waits for it."""
        is_local = not self._registry.named(outer.model).config.is_remote
        if is_local and isinstance(deployment, LocalDeployment) and not self._registry.loader.has_room(deployment):
            message = (
                f"A plugin asked for `{deployment.name}`, which has no room while this request keeps `{outer.model}` "
                "loaded. It must ask in `request_started`, or the models need a higher limit."
            )
            raise RequestError(message, status=500, code="plugin_error")


def _as_chat(request: Request) -> Request:
    for field in ("n", "n_cmpl", "stream", "stream_options"):
        request.body.pop(field, None)  # There is one reply, and it is whole.
    return fan_out(request.body, request)[0]


def _as_embedding(request: Request, deployment: Deployment) -> Request:
    EmbeddingBody.read(request.body)
    if deployment.config.truncate:
        request.body.setdefault("truncate", True)
    return request
