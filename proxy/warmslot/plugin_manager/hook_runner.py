"""Calling one model's plugins in order.

pluggy registers and validates the hooks. The calls are made here, one at a time, because each may have
to be awaited, and a failure must name its plugin.
"""

import asyncio
import contextlib
import copy
import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from types import NoneType
from typing import Any, TypeVar, cast

import pluggy

from warmslot.errors import DeadlineError, RequestError
from warmslot.plugin import Hooks, Model, Plugin, Prompt, Request, SlotOption
from warmslot.plugin_manager.blame import Blaming, GuardedWatcher, PluginError, wrong_result
from warmslot.plugin_manager.trace import HookCall, note_failure, tracing
from warmslot.tasks import give_way, rest_of
from warmslot_plugins import BUILT_IN, SAFEGUARDS

log = logging.getLogger(__name__)

T = TypeVar("T")

SLOW_SECONDS = 600
"""For loading, and for the built-in plugins, which wait only for llama-server and for work with its own deadline."""
DEADLINES: dict[str, float] = {
    "configure_launch": SLOW_SECONDS,
    "model_started": SLOW_SECONDS,
    "slot_granted": 1,
    "turn_ended": 5,
    "plan_prefill": 5,
}
"""In seconds. A slot or the conversation's next turn waits for the short ones. Others have `Plugin.hook_seconds`."""
_STARTING = ("configure_launch", "model_started")
NOTICE_SECONDS = 10


def plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("warmslot")
    manager.add_hookspecs(Hooks)
    return manager


def is_built_in(plugin: Plugin) -> bool:
    return type(plugin) in BUILT_IN.values() or type(plugin) in SAFEGUARDS.values()


class HookRunner:
    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        self._plugins = dict(plugins)
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @functools.cached_property
    def _hooks(self) -> dict[str, list[pluggy.HookImpl]]:
        """Registering takes milliseconds, and most of a folder's models are never asked for."""
        manager = plugin_manager()
        for name, plugin in self._plugins.items():
            manager.register(plugin, name)
        order = list(self._plugins)

        def place(impl: pluggy.HookImpl) -> tuple[int, int]:
            return impl.trylast - impl.tryfirst, order.index(impl.plugin_name)

        return {name: sorted(caller.get_hookimpls(), key=place) for name, caller in vars(manager.hook).items()}

    def __contains__(self, plugin: str) -> bool:
        return plugin in self._plugins

    @property
    def plugins(self) -> list[Plugin]:
        return list(self._plugins.values())

    def only(self, keep: Callable[[Plugin], bool]) -> "HookRunner":
        runner = copy.copy(self)
        runner._plugins = {name: plugin for name, plugin in self._plugins.items() if keep(plugin)}
        runner._hooks = {
            hook: [impl for impl in impls if impl.plugin_name in runner._plugins] for hook, impls in self._hooks.items()
        }
        return runner

    def after(self, earlier: "HookRunner") -> "HookRunner":
        """A runner that calls the plugins of `earlier`, and then these. It is only for calling hooks."""
        runner = copy.copy(self)
        runner._hooks = {
            hook: sorted(earlier._hooks[hook] + impls, key=lambda impl: impl.trylast - impl.tryfirst)
            for hook, impls in self._hooks.items()
        }
        return runner

    def implements(self, *hooks: str) -> bool:
        return any(map(self._hooks.get, hooks))

    async def run(self, hook: str, after_each: Callable[..., None] | None = None, **arguments: Any) -> None:
        """`after_each` is given the request, so that each plugin finds it in its usual form."""
        for impl in self._hooks[hook]:
            await self._await(impl, hook, arguments)
            try:
                if after_each:
                    after_each(arguments["request"])
            except Exception as error:
                raise PluginError(impl.plugin_name, hook, error) from None

    async def notify(self, hook: str, **arguments: Any) -> list[RequestError]:
        """For hooks that fire when there is no request left to fail. Returns the failures, which are logged."""
        failures = []
        for impl in self._hooks[hook]:
            try:
                await self._await(impl, hook, arguments)
            except RequestError as error:
                if not isinstance(error, PluginError):
                    note_failure(error)
                    log.warning("Plugin `%s` could not finish %s: %s", impl.plugin_name, hook, error)
                failures.append(error)
        return failures

    async def first(self, hook: str, expected: type[T], **arguments: Any) -> T | None:
        for impl in self._hooks[hook]:
            result: T | None = await self._await(impl, hook, arguments, expected)
            if result is not None:
                return result
        return None

    async def answers(self, hook: str, expected: type[T], **arguments: Any) -> AsyncIterator[tuple[str, T]]:
        """Each with its plugin's name, asking no further than is taken. A failure is logged, and is no answer."""
        for impl in self._hooks[hook]:
            result = None
            with contextlib.suppress(RequestError):
                result = await self._await(impl, hook, arguments, expected)
            if result is not None:
                yield impl.plugin_name, result

    async def pieces(self, hook: str, convert: Callable[[Any], T], **arguments: Any) -> AsyncGenerator[tuple[str, T]]:
        """All that the first plugin with anything returns or yields, with its name. Each piece has a deadline."""
        for impl in self._hooks[hook]:
            result = await self._await(impl, hook, arguments, object)
            if result is None:
                continue
            has_given = False
            async with contextlib.aclosing(_stream_of(result)) as stream:
                while True:
                    await give_way()
                    with Blaming(self.seconds, impl.plugin_name, hook):
                        if (piece := await _in_time(anext(stream, None), impl, hook)) is None:
                            break
                        converted = convert(piece)
                    has_given = True
                    yield impl.plugin_name, converted
            if has_given:
                return

    def results(self, hook: str, convert: Callable[[Any], T], **arguments: Any) -> list[tuple[str, T]]:
        """What each plugin returns from a plain hook, with the plugin's name."""
        results = []
        for impl in self._hooks[hook]:
            with Blaming(self.seconds, impl.plugin_name, hook):
                if (result := impl.function(*map(arguments.get, impl.argnames))) is not None:
                    results.append((impl.plugin_name, convert(result)))
        return results

    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> Prompt:
        for impl in self._hooks["rewrite_prompt"]:
            arguments = {"request": request, "prompt": prompt, "model": model}
            if rewritten := await self._await(impl, "rewrite_prompt", arguments, Prompt):
                if rewritten.opening not in ("", prompt.opening):
                    _warn_once(f"Plugin `{impl.plugin_name}` changes the opening in rewrite_prompt, which is ignored.")
                prompt = Prompt(rewritten.history, prompt.opening)
        return prompt

    def score_slot(self, request: Request, option: SlotOption) -> float:
        return sum(cost for _, cost in self.results("score_slot", float, request=request, option=option))

    def prioritize(self, request: Request) -> float:
        return sum(rank for _, rank in self.results("prioritize", float, request=request))

    async def watchers(self, request: Request, prompt: Prompt, model: Model) -> list[GuardedWatcher]:
        arguments = {"request": request, "prompt": prompt, "model": model}
        return [
            GuardedWatcher(watcher, impl.plugin_name, self.seconds)
            for impl in self._hooks["watch_reply"]
            if (watcher := await self._await(impl, "watch_reply", arguments, object))
        ]

    async def _await(
        self, impl: pluggy.HookImpl, hook: str, arguments: Mapping[str, Any], expected: type = NoneType
    ) -> Any:
        await give_way()
        with Blaming(self.seconds, impl.plugin_name, hook):
            result = impl.function(*map(arguments.get, impl.argnames))
            if result is not None and inspect.isawaitable(result):
                result = await _in_time(result, impl, hook)
            if result is not None and not _is_expected(result, expected, arguments):
                raise wrong_result(f"`{hook}`", expected, result)
        if trace := tracing.get():
            trace.calls.append(HookCall(impl.plugin, hook, arguments, result))
        return result


def _is_expected(result: object, expected: type, arguments: Mapping[str, Any]) -> bool:
    """A hook that changes an argument in place may hand it back: nothing is lost by ignoring that."""
    if expected is NoneType:
        return any(result is argument for argument in arguments.values())
    return isinstance(result, expected)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


async def _stream_of(result: object) -> AsyncGenerator[object]:
    if isinstance(result, AsyncIterator):
        async for piece in result:
            yield piece
    else:
        for piece in result if isinstance(result, Iterator) else [result]:
            yield piece


async def _in_time(result: Awaitable[T], impl: pluggy.HookImpl, hook: str) -> T | None:
    steps = (_watched(result, impl.plugin_name, hook) if hook in _STARTING else result).__await__()
    try:
        waited = next(steps)
    except StopIteration as end:
        return cast("T", end.value)  # Most hooks never wait, and a timer would cost more than they do.
    plugin = cast("Plugin", impl.plugin)
    seconds = DEADLINES.get(hook, SLOW_SECONDS if is_built_in(plugin) else plugin.hook_seconds)
    try:
        async with asyncio.timeout(seconds) as deadline:
            return await rest_of(steps, waited)
    except TimeoutError:
        if not deadline.expired():
            raise
    message = f"Plugin `{impl.plugin_name}` did not finish {hook} within {seconds:g} seconds."
    if hook != "slot_granted":  # That one is only told of what has been decided, so no rule is skipped.
        raise PluginError(impl.plugin_name, hook, DeadlineError(message))
    log.error("%s", message)
    return None


async def _watched(result: Awaitable[T], plugin: str, hook: str) -> T:
    """A load or a reload waits for this hook, for so long that the operator must be told why."""
    message = "Plugin `%s` is still in %s after %g seconds, and its model waits. It has %g seconds in all."
    arguments = plugin, hook, NOTICE_SECONDS, DEADLINES[hook]
    notice = asyncio.get_running_loop().call_later(NOTICE_SECONDS, log.warning, message, *arguments)
    try:
        return await result
    except asyncio.CancelledError:
        log.error("Plugin `%s` was cancelled before it had finished %s.", plugin, hook)
        raise
    finally:
        notice.cancel()
