"""A remote model, as plugins see it."""

from warmslot.backends.remote.router import Router
from warmslot.plugin import JSON, Prompt, Request
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.media import PUBLIC_MARKER
from warmslot.prompts.renderer import Renderer
from warmslot.prompts.tokens import Post, count_text, split_text
from warmslot.scheduler.media import TAG

UNKNOWN_CONTEXT = 2**20
"""A node that has not loaded its model may not know its context yet. It will enforce it."""


class RemoteModel:
    exact_prompts = False

    def __init__(
        self,
        name: str,
        router: Router,
        hooks: HookRunner,
        context: int | None,
        post: Post,
    ) -> None:
        self.name = name
        self.post = post
        self.renderer = Renderer(post, PUBLIC_MARKER)
        self._router = router
        self._hooks = hooks
        self._context = context

    @property
    def known_context(self) -> int | None:
        sizes = [self._context, *(worker.facts.get("context") for worker in self._router.workers.values())]
        return min(filter(None, sizes), default=None)

    @property
    def context(self) -> int:
        return self.known_context or UNKNOWN_CONTEXT

    @property
    def template(self) -> str | None:
        return next((text for worker in self._router.live if (text := worker.facts.get("template"))), None)

    async def render(self, body: JSON) -> str:
        return await self.renderer.render(body)

    async def prompt(self, request: Request) -> Prompt:
        own = await self.renderer.own_prompt(request)
        return await self._hooks.rewrite_prompt(request, own, self)

    async def tokenize(self, text: str) -> list[bytes]:
        return await split_text(self.post, text)

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        return await count_text(self.post, TAG.sub("", prompt.text), self.context)

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        if len(prompt.text.encode()) + room < self.context:
            return True
        return await self.count_tokens(request, prompt) + room <= self.context
