"""Running plugins on the small chat templates, with no server."""

import asyncio
import copy
import json
from dataclasses import replace
from functools import cache

import jinja2

from benchmarks.support.templates import path_of
from warmslot.plugin import Prompt, Reply, Request, RequestError, Turn, text_of
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.hook_runner import HookRunner

LONG = " ".join(["It is seven."] * 14)
"""A reply that is long enough to tell its conversation from others."""


def storage(plugin_class, limit=2**24):
    return PluginStorage(Database(None, limit), "chat", "plugin", plugin_class)


def _refuse(message):
    raise RequestError(message)


@cache
def _compiled(name):
    environment = jinja2.Environment()
    environment.globals["raise_exception"] = _refuse
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(path_of(name).read_text())


class JinjaModel:
    """Renders as the server would, for the templates here."""

    exact_prompts = True
    context = 10**6

    def __init__(self, name):
        self._template = _compiled(name)

    async def render(self, body):
        messages = [message | {"content": text_of(message)} for message in copy.deepcopy(body["messages"])]
        for one in (one for message in messages for one in message.get("tool_calls", ())):
            try:
                one["function"]["arguments"] = json.loads(one["function"]["arguments"])
            except ValueError:
                _refuse("the arguments are not JSON")
        return self._template.render(
            messages=messages,
            tools=body.get("tools"),
            add_generation_prompt=body.get("add_generation_prompt", True),
            **body.get("chat_template_kwargs", {}),
        )

    async def fits(self, request, prompt, room=1):
        return len(prompt.text) + room <= self.context

    async def count_tokens(self, request, prompt):
        return len(prompt.text)

    async def own_prompt(self, request):
        sent = replace(request, body=dict(request.body))
        await self.hooks.run("prepare_body", request=sent, model=self)
        text = await self.render(sent.body)
        history = await self.render(sent.body | {"add_generation_prompt": False})
        return Prompt(history, text[len(history) :])

    async def prompt(self, request):
        return await self.hooks.rewrite_prompt(request, await self.own_prompt(request), self)


class Stage:
    """Plugins, taken through whole turns. The settings are the first's, and `then` has later plugins with theirs."""

    def __init__(self, template, plugin_class, then=(), **settings):
        self.model = JinjaModel(template)
        self.plugins = {
            kind.__name__: kind(kind.__annotations__["settings"](**own), storage(kind))
            for kind, own in [(plugin_class, settings), *then]
        }
        self._chain = self.model.hooks = HookRunner(self.plugins)
        asyncio.run(self._chain.run("model_started", model=self.model))

    def prompt(self, messages, reply=None, raw=None, scope="", **fields):
        """The prompt for these messages. With `reply`, the turn is then ended, and remembered."""
        self.request = Request(body=copy.deepcopy({"messages": messages, **fields}), scope=scope)
        return asyncio.run(self._turn(self.request, reply, raw))

    async def _turn(self, request, message, raw):
        await self._chain.run("rewrite_request", request=request, model=self.model)
        prompt = await self.model.prompt(request)
        if message:
            reply = Reply(
                content=message["content"],
                reasoning=message.get("reasoning_content", ""),
                tool_calls=copy.deepcopy(message.get("tool_calls", [])),
                finish_reason="stop",
                prompt_tokens=len(prompt.text),
                raw=message["content"] if raw is None else raw,
            )
            await self._chain.run("turn_ended", turn=Turn(request, prompt, reply), model=self.model)
        return prompt.text
