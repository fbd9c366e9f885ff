"""A loaded model, as plugins see it: its prompts and their lengths."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import orjson
import xxhash

from warmslot.engine.launching import Launched
from warmslot.engine.media import TAG, Media
from warmslot.engine.rendering import Renderer
from warmslot.host.chain import Chain
from warmslot.plugin import JSON, Prompt, Request, text_of
from warmslot.servers.client import ServerLostError
from warmslot.slots.pool import Pool
from warmslot.slots.prefix import Content

TOPIC_CHARS = 256
MARGIN = 8
"""For a start token, and a join that splits differently."""
COUNTED_CHARS_A_TOKEN = 16
"""Tokenizing takes 50 bytes of the server's memory a character, so a text far too long is only sampled."""


class LoadedModel:
    def __init__(self, name: str, launched: Launched, pool: Pool, chain: Chain, context: int | None) -> None:
        self.name = name
        self.template = launched.template
        self.context = min(launched.servers[0].context, context or launched.servers[0].context)
        self.exact_prompts = False
        self.renderer = Renderer(self.post, launched.marker)
        self._pool = pool
        self._chain = chain

    async def post(self, path: str, body: JSON) -> Any:
        """A call that touches no slot, so that any server may take it, and it can be made again."""
        server = await self._pool.live_server()
        try:
            return await server.client.post(path, body)
        except ServerLostError:
            await server.confirm()
            return await (await self._pool.live_server()).client.post(path, body)

    async def render(self, body: JSON) -> str:
        return await self.renderer.render(body)

    async def prompt(self, request: Request) -> Prompt:
        return await self._chain.rewrite_prompt(request, await self.renderer.own_prompt(request), self)

    async def tokenize(self, text: str) -> list[bytes]:
        answer = await self.post("/tokenize", {"content": text, "with_pieces": True})
        pieces = (token["piece"] for token in answer["tokens"])
        return [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces]

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        if request.kind == "completion" and isinstance(given := request.body["prompt"], list):
            return len((await self.post("/tokenize", {"content": given}))["tokens"])
        text = TAG.sub("", prompt.text)
        sample = text[: COUNTED_CHARS_A_TOKEN * self.context]
        answer = await self.post("/tokenize", {"content": sample, "add_special": True})
        return len(answer["tokens"]) * max(len(text), 1) // max(len(sample), 1)

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        # No token is shorter than a byte, and a slot's count is known for the part that it shares.
        content = self.content(request, prompt.text)
        bounds = [held.tokens + len(content.text) - shared for shared, held in self._pool.scheduler.nearest(content)]
        if min([len(content.text), *bounds]) + MARGIN + room <= self.context:
            return True
        return await self.count_tokens(request, prompt) + room <= self.context

    def content(self, request: Request, text: str) -> Content:
        """A text as the scheduler knows it, with its tokens estimated."""
        # An adapter changes what tokens leave in the cache, so its states are kept apart like another user's.
        lora = request.body.get("lora")
        scope = f"{request.scope}\0{orjson.dumps(lora).decode()}" if lora else request.scope
        content = Content(scope, Media.of(request.body).weighted(text), 0, _topic(request, text))
        shared, held = max(self._pool.scheduler.nearest(content), key=itemgetter(0), default=(0, content))
        tokens = held.tokens_in(shared) + self._pool.keeper.rates.tokens_in(len(content.text) - shared)
        return replace(content, tokens=max(tokens, 1))


def _topic(request: Request, text: str) -> str:
    """A conversation is told by its first picture, or else by its first question."""
    question = next((text_of(message) for message in request.messages if message["role"] == "user"), None)
    picture = TAG.search(text)
    start = picture[0] if picture else text[:TOPIC_CHARS] if question is None else question
    return xxhash.xxh3_64_hexdigest(start.encode())
