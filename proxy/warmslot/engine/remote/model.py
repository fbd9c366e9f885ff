"""A remote model, as plugins see it."""

from warmslot.engine.prompts.media import PUBLIC_MARKER
from warmslot.engine.prompts.rendering import Renderer
from warmslot.engine.prompts.tokenizing import Post, count_text, split_text
from warmslot.engine.remote.cluster import Cluster
from warmslot.host.chain import Chain
from warmslot.plugin import JSON, Prompt, Request
from warmslot.slots.media import TAG

UNKNOWN_CONTEXT = 2**20
"""A node that has not loaded its model may not know its context yet. It will enforce it."""


class RemoteModel:
    exact_prompts = False

    def __init__(
        self,
        name: str,
        cluster: Cluster,
        chain: Chain,
        context: int | None,
        post: Post,
    ) -> None:
        self.name = name
        self.post = post
        self.renderer = Renderer(post, PUBLIC_MARKER)
        self._cluster = cluster
        self._chain = chain
        self._context = context

    @property
    def known_context(self) -> int | None:
        sizes = [self._context, *(node.facts.get("context") for node in self._cluster.nodes.values())]
        return min(filter(None, sizes), default=None)

    @property
    def context(self) -> int:
        return self.known_context or UNKNOWN_CONTEXT

    @property
    def template(self) -> str | None:
        return next((text for node in self._cluster.live if (text := node.facts.get("template"))), None)

    async def render(self, body: JSON) -> str:
        return await self.renderer.render(body)

    async def prompt(self, request: Request) -> Prompt:
        own = await self.renderer.own_prompt(request)
        return await self._chain.rewrite_prompt(request, own, self)

    async def tokenize(self, text: str) -> list[bytes]:
        return await split_text(self.post, text)

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        return await count_text(self.post, TAG.sub("", prompt.text), self.context)

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        if len(prompt.text.encode()) + room < self.context:
            return True
        return await self.count_tokens(request, prompt) + room <= self.context
