"""A model that can be asked, as plugins and the pipeline see it."""

import copy
import functools
from dataclasses import dataclass, replace

from warmslot.errors import RequestError
from warmslot.llamacpp import wrapper
from warmslot.llamacpp.errors import GrammarError, PrefillError
from warmslot.plugin import JSON, Prompt, Request, listed_tools
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.prompts.renderer import Renderer, TemplateError
from warmslot.prompts.resuming import Resumer
from warmslot.prompts.token_counts import Post, TokenCounts

MAX_REPAIRS = 8
"""Refusals of one request that the plugins are offered."""
_REPAIRS = object()
_REPAIRABLE = {TemplateError: "invalid_prompt", GrammarError: "invalid_grammar", PrefillError: "invalid_prefill"}


@dataclass(kw_only=True, eq=False)
class ServedModel:
    """It implements `warmslot.plugin.Model`, which describes the members that plugins use."""

    name: str
    context: int
    template: str | None
    exact_prompts: bool
    hooks: HookRunner
    renderer: Renderer
    counts: TokenCounts

    post: Post
    """For calls that touch no slot, which any of its servers may take."""

    special_tokens: frozenset[str] = frozenset()

    needs_prompt: bool = True
    """False where neither a scheduler nor a plugin reads it, which saves a call to the server."""

    @functools.cached_property
    def resumer(self) -> Resumer:
        return Resumer(self.renderer)

    async def render(self, body: JSON) -> str:
        return await self.renderer.render(body)

    async def own_prompt(self, request: Request) -> Prompt:
        return await self.renderer.own_prompt(self._as_shown(await self._prepared(request)))

    async def prompt(self, request: Request) -> Prompt:
        return await self.hooks.rewrite_prompt(request, await self.own_prompt(request), self)

    async def repair(self, request: Request, error: RequestError) -> bool:
        """Offer a refusal to the plugins. Returns whether one has changed the request, so that it may now pass."""
        code = _REPAIRABLE.get(type(error))
        if request.kind != "chat" or not code:
            return False
        request.state[_REPAIRS] = attempts = request.state.get(_REPAIRS, 0) + 1
        if attempts > MAX_REPAIRS:
            return False
        error = RequestError(error.message, code=code)
        return bool(await self.hooks.first("repair_request", bool, request=request, error=error, model=self))

    async def repaired_prompt(self, request: Request) -> Prompt:
        while True:
            try:
                return await self.prompt(request)
            except TemplateError as error:
                if not await self.repair(request, error):
                    raise

    async def tokenize(self, text: str, *, special: bool = True) -> list[bytes]:
        answer = await self.post("/tokenize", {"content": text, "with_pieces": True, "parse_special": special})
        pieces = (token["piece"] for token in answer["tokens"])
        return [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces]

    async def count_tokens(self, request: Request, prompt: Prompt) -> int:
        return (await self.counts.count(request, prompt.text, self.context)).total

    async def fits(self, request: Request, prompt: Prompt, room: int = 1) -> bool:
        if self.counts.at_most(request, prompt.text) + room <= self.context:
            return True
        tokens = await self.counts.count(request, prompt.text, self.context)
        # A guess may make room for a reply, but must never refuse a prompt: the server will count it exactly.
        return (tokens.total if room > 1 else tokens.measured) + room <= self.context

    async def build(self, request: Request) -> tuple[Prompt, Prompt, JSON]:
        """The template's own prompt, the one to evaluate, and the body that has the server do so."""
        renderer = self.renderer
        sent = await self._prepared(request)
        if not self.needs_prompt:
            return Prompt(""), Prompt(""), _with_allowed_tools(sent, request).body
        own = await renderer.own_prompt(self._as_shown(sent))
        given = {name: copy.copy(value) for name, value in request.body.items()}
        prompt = await self.hooks.rewrite_prompt(request, own, self)
        if request.body != given:
            sent = await self._prepared(request)  # A plugin has changed it, as by trimming the history.
        if request.allowed_tools is not None or self._as_shown(sent) is not sent:
            # The grammar is made from the tools that may be called. The exact prompt lists the same ones as ever.
            own = await renderer.own_prompt(_with_allowed_tools(sent, request))
        is_rewritable = self.exact_prompts or request.kind == "completion" or prompt == own
        if is_rewritable:
            body = await renderer.upstream_body(_with_allowed_tools(sent, request), own, prompt)
            if body:
                return own, prompt, body
        # A plugin may have changed the request as well.
        sent = _with_allowed_tools(await self._prepared(request), request)
        own = await renderer.own_prompt(sent)
        return own, own, await renderer.upstream_body(sent, own, own) or sent.body

    def _as_shown(self, sent: Request) -> Request:
        """Without the tools that the history defines. If none were left, the template would not say how to call one."""
        listed = listed_tools(sent.body) if sent.kind == "chat" and self.exact_prompts else None
        if not listed or len(listed) == len(sent.body["tools"]):
            return sent
        return replace(sent, body=sent.body | {"tools": listed})

    async def _prepared(self, request: Request) -> Request:
        """A copy with the body that is rendered and sent. It shares the request's notes and state."""
        sent = replace(request, body=dict(request.body))
        if request.kind == "completion":
            self.renderer.end_with_text(sent)
            if self.needs_prompt:
                await self.renderer.drop_start_token(sent)
        elif request.kind == "chat":
            await self.hooks.run("prepare_body", request=sent, model=self)
            if sent.body.get("tools") and self.renderer.is_wrapped and wrapper.adds_tools(self.template or ""):
                request.report_repair("tools_as_text", "tools")
        return sent


def infill_text(body: JSON) -> str:
    """The server builds this prompt from tokens. The scheduler gets its parts, in the server's order."""
    files = (f"{chunk.get('filename', '')}\n{chunk['text']}" for chunk in body["input_extra"])
    return "\x1f".join(["", *files, body["input_prefix"] + body["prompt"], body["input_suffix"], ""])


def _with_allowed_tools(sent: Request, request: Request) -> Request:
    """Escaping may have changed a tool's name, so the tools that are sent are told by their places."""
    if request.allowed_tools is None:
        return sent
    pairs = zip(sent.body["tools"], request.body["tools"], strict=False)
    tools = [tool for tool, given in pairs if given["function"]["name"] in request.allowed_tools]
    return replace(sent, body=sent.body | {"tools": tools})
