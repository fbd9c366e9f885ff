"""Calling one model's plugins in order.

pluggy registers and validates the hooks. The calls are made here, one at a time, because each may have
to be awaited, and a failure has to be laid at one plugin's door.
"""

import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pluggy

from warmslot.errors import RequestError
from warmslot.plugin import Delta, Hooks, Model, Plugin, Prompt, Request, SlotOption, Stop, Watcher

log = logging.getLogger(__name__)


def plugin_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("warmslot")
    manager.add_hookspecs(Hooks)
    return manager


class PluginError(RequestError):
    def __init__(self, plugin: str, hook: str, cause: Exception) -> None:
        # The cause's text may quote a prompt, so only the operator's log gets it.
        message = f"Plugin `{plugin}` failed in {hook} with {type(cause).__name__}. The log has the details."
        super().__init__(message, status=500, code="plugin_error")
        self.cause = cause
        log.error("Plugin `%s` failed in %s", plugin, hook, exc_info=cause)


class HookRunner:
    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        manager = plugin_manager()
        for name, plugin in plugins.items():
            manager.register(plugin, name)
        order = list(plugins)
        self._hooks: dict[str, list[pluggy.HookImpl]] = {
            name: sorted(caller.get_hookimpls(), key=lambda impl: order.index(impl.plugin_name))
            for name, caller in vars(manager.hook).items()
        }
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def implements(self, *hooks: str) -> bool:
        return any(map(self._hooks.get, hooks))

    async def run(self, hook: str, **arguments: Any) -> None:
        for impl in self._hooks[hook]:
            await self._await(impl, hook, arguments)

    async def notify(self, hook: str, **arguments: Any) -> None:
        """For hooks that fire when there is no request left to fail."""
        for impl in self._hooks[hook]:
            try:
                await self._await(impl, hook, arguments)
            except PluginError:
                continue
            except RequestError as error:
                log.warning("Plugin `%s` could not finish %s: %s", impl.plugin_name, hook, error)

    async def first_text(self, hook: str, **arguments: Any) -> str | None:
        for impl in self._hooks[hook]:
            text: str | None = await self._await(impl, hook, arguments, str)
            if text is not None:
                return text
        return None

    async def rewrite_prompt(self, request: Request, prompt: Prompt, model: Model) -> Prompt:
        for impl in self._hooks["rewrite_prompt"]:
            arguments = {"request": request, "prompt": prompt, "model": model}
            if rewritten := await self._await(impl, "rewrite_prompt", arguments, Prompt):
                prompt = Prompt(rewritten.history, prompt.opening)
        return prompt

    def score_slot(self, request: Request, option: SlotOption) -> float:
        arguments = {"request": request, "option": option}
        total: Any = 0.0
        for impl in self._hooks["score_slot"]:
            started = time.perf_counter()
            try:
                total += impl.function(*map(arguments.get, impl.argnames)) or 0.0
            except Exception as error:
                raise _blame(impl, "score_slot", error) from None
            self.seconds[impl.plugin_name] += time.perf_counter() - started
        return float(total)

    async def watchers(self, request: Request, prompt: Prompt, model: Model) -> list[Watcher]:
        arguments = {"request": request, "prompt": prompt, "model": model}
        return [
            self._guarded(impl, watcher)
            for impl in self._hooks["watch_reply"]
            if (watcher := await self._await(impl, "watch_reply", arguments))
        ]

    def _guarded(self, impl: pluggy.HookImpl, watcher: Watcher) -> Watcher:
        def watch(delta: Delta) -> Stop | None:
            started = time.perf_counter()
            try:
                return watcher(delta)
            except Exception as error:
                raise _blame(impl, "watch_reply", error) from None
            finally:
                self.seconds[impl.plugin_name] += time.perf_counter() - started

        return watch

    async def _await(
        self, impl: pluggy.HookImpl, hook: str, arguments: Mapping[str, Any], expected: type = object
    ) -> Any:
        started = time.perf_counter()
        try:
            result = impl.function(*map(arguments.get, impl.argnames))
            if result is not None and inspect.isawaitable(result):
                result = await result
            if result is not None and not isinstance(result, expected):
                raise TypeError(f"{hook} must return {expected.__name__} or None, not {type(result).__name__}")
        except Exception as error:
            raise _blame(impl, hook, error) from None
        finally:
            self.seconds[impl.plugin_name] += time.perf_counter() - started
        return result


def _blame(impl: pluggy.HookImpl, hook: str, error: Exception) -> RequestError:
    return error if isinstance(error, RequestError) else PluginError(impl.plugin_name, hook, error)
