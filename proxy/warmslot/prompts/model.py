"""A loaded model, as plugins see it: its prompts and their lengths."""

import asyncio
import contextlib
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import orjson
import xxhash

from warmslot.backends.local.launcher import RunningServers
from warmslot.backends.local.slot_manager import SlotManager
from warmslot.errors import RequestError
from warmslot.llamacpp.capabilities import Feature
from warmslot.llamacpp.errors import ServerLostError
from warmslot.plugin import JSON, Prompt, Request, text_of
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.media import Media
from warmslot.prompts.renderer import Renderer
from warmslot.prompts.tokens import COUNTED_CHARS_A_TOKEN, count_text, split_text
from warmslot.scheduler.media import TAG, WEIGHT, Tokens
from warmslot.scheduler.prefix import CachedPrefix

TOPIC_CHARS = 256
MARGIN = 8
"""For a start token, and a join that splits differently."""


class _Estimate(NamedTuple):
    content: CachedPrefix
    tags: list[str]
    nearest: list[tuple[int, CachedPrefix]]


class LoadedModel:
    def __init__(
        self, name: str, launched: RunningServers, pool: SlotManager, hooks: HookRunner, context: int | None
    ) -> None:
        self.name = name
        self.template = launched.template
        self.context = min(launched.servers[0].context, context or launched.servers[0].context)
        self.exact_prompts = launched.capabilities.has(Feature.EXACT_PROMPTS)
        self.renderer = Renderer(self.post, launched.marker, is_wrapped=self.exact_prompts)
        self._pool = pool
        self._hooks = hooks
        self._costs = pool.media_costs
        self._learning: set[asyncio.Task[None]] = set()
        pool.on_counted = self._counted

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
        return await self._hooks.rewrite_prompt(request, await self.renderer.own_prompt(request), self)

    async def tokenize(self, text: str) -> list[bytes]:
        return await split_text(self.post, text)

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        return (await self._count(request, prompt)).total

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        # No token is shorter than a byte, and a slot's count is known for the part that it shares.
        content, tags, nearest = self._estimate(request, prompt.text)

        def most_beyond(start: int) -> int:
            length, new = _beyond(content, tags, start)
            return length + (self._costs.of(request.scope, new).total if new else 0)

        most = self.context - MARGIN - room
        if most_beyond(0) <= most or any(held.tokens + most_beyond(shared) <= most for shared, held in nearest):
            return True
        tokens = await self._count(request, prompt)
        # A guess may make room for a reply, but must never refuse a prompt: the server will count it exactly.
        return (tokens.total if room > 1 else tokens.measured) + room <= self.context

    def content(self, request: Request, text: str) -> CachedPrefix:
        """A text as the scheduler knows it, with its tokens estimated."""
        return self._estimate(request, text).content

    def unknown_bytes(self, request: Request, text: str) -> int:
        """How much of a text no slot or snapshot has a count for."""
        content, _, nearest = self._estimate(request, text)
        return len(content.text) - max((shared for shared, _ in nearest), default=0)

    def _estimate(self, request: Request, text: str) -> _Estimate:
        """It is asked for several times in a row. What pictures cost may be learnt in between."""
        last: tuple[str, _Estimate] | None = request.state.get(self)
        if not last or last[0] != text or last[1].tags:
            last = request.state[self] = text, self._estimate_anew(request, text)
        return last[1]

    def _estimate_anew(self, request: Request, text: str) -> _Estimate:
        # An adapter changes what tokens leave in the cache, so its states are kept apart like another user's.
        lora = request.body.get("lora")
        scope = f"{request.scope}\0{orjson.dumps(lora).decode()}" if lora else request.scope
        media = Media.of(request.body)
        tags = media.found_in(text)
        media_tokens = max(self._costs.of(request.scope, tags).total, 1) if tags else 0
        content = CachedPrefix(scope, media.weighted(text), 0, _conversation_key(request, text, tags), media_tokens)
        nearest = self._pool.scheduler.nearest(content)
        shared, held = max(nearest, key=itemgetter(0), default=(0, content))
        length, new = _beyond(content, tags, shared)
        tokens = held.tokens_in(shared) + self._pool.snapshots.costs.tokens_in(length)
        tokens += self._costs.of(request.scope, new).total if new else 0
        return _Estimate(content.extended(b"", max(tokens, 1)), tags, nearest)

    async def learn_length(self, request: Request, prompt: Prompt, tokens: int) -> bool:
        """Take the count from a server's refusal. Returns whether the prompt's pictures had been underrated."""
        tags = Media.of(request.body).found_in(prompt.text)
        before = self._costs.of(request.scope, tags)
        if not self._costs.are_measured(request.scope, tags):
            await self._learn(request.scope, prompt.text, tags, tokens)
        return self._costs.of(request.scope, tags).total > before.total

    async def _count(self, request: Request, prompt: Prompt) -> Tokens:
        if request.kind == "completion" and isinstance(given := request.body["prompt"], list):
            return Tokens(len((await self.post("/tokenize", {"content": given}))["tokens"]))
        tags = Media.of(request.body).found_in(prompt.text)
        if tags and self._learning:
            await asyncio.wait(self._learning)
        media = self._costs.of(request.scope, tags)
        return replace(media, measured=media.measured + await count_text(self.post, prompt.text, self.context))

    def _counted(self, content: CachedPrefix) -> None:
        scope, text = content.owner, content.text.decode()
        tags = [found[0] for found in TAG.finditer(text) if text.startswith(WEIGHT.decode(), found.end())]
        if not self._costs.are_measured(scope, tags):
            task = self._pool.tasks.spawn(self._learn(scope, text.replace(WEIGHT.decode(), ""), tags, content.tokens))
            self._learning.add(task)
            task.add_done_callback(self._learning.discard)

    async def _learn(self, scope: str, text: str, tags: list[str], tokens: int) -> None:
        if len(text) > COUNTED_CHARS_A_TOKEN * self.context:
            return
        with contextlib.suppress(RequestError):
            self._costs.learn(scope, tags, tokens - await count_text(self.post, text, self.context))


def _beyond(content: CachedPrefix, tags: list[str], start: int) -> tuple[int, list[str]]:
    """What follows the first `start` bytes: the length of its text, and its pictures."""
    pictures = content.pictures_from(start)
    if not pictures:
        return max(len(content.text) - start, 0), []
    new = tags[len(tags) - pictures :]
    return max(len(content.text) - start - sum(len(one) + len(WEIGHT) for one in new), 0), new


def _conversation_key(request: Request, text: str, tags: list[str]) -> str:
    """A conversation is told by the picture that it opens with, or else by its first question."""
    place = next((index for index, message in enumerate(request.messages) if message["role"] == "user"), None)
    if place is None:
        start, has_picture = text[:TOPIC_CHARS], bool(tags) and text.find(tags[0]) < TOPIC_CHARS
    else:
        opening = request.messages[: place + 1]
        start, has_picture = text_of(opening[-1]), bool(tags and Media.of({"messages": opening}).tags)
    return xxhash.xxh3_64_hexdigest((tags[0] if has_picture else start).encode())
