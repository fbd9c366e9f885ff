"""Making plugins' instances, and tearing them down when nothing uses them any more."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from warmslot.erasure import Erasure
from warmslot.errors import RequestError, SetupError
from warmslot.plugin import Plugin
from warmslot.plugin_manager.database import Database, PluginStorage
from warmslot.plugin_manager.discovery import ChosenPlugin
from warmslot.plugin_manager.hook_runner import HookRunner
from warmslot.tasks import Tasks

TEARDOWN_SECONDS = 10


@dataclass(frozen=True)
class PluginSet:
    """The plugins of one model, or of the server."""

    chosen: list[ChosenPlugin]
    instances: dict[str, Plugin] = field(compare=False)
    hooks: HookRunner = field(compare=False)


class PluginInstances:
    def __init__(self, database: Database, in_use: Callable[[], Iterable[HookRunner]] = tuple) -> None:
        self._database = database
        self._in_use = in_use
        self._current: dict[str, PluginSet] = {}
        self._others: list[HookRunner] = []
        """Those that were replaced, or made for a configuration that is not in force."""
        self._is_changing = False
        self._tasks = Tasks()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Around `get` and `commit`, between which new instances are not in use yet."""
        self._is_changing = True
        try:
            yield
        finally:
            self._is_changing = False
            self.collect()

    def get(self, model: str, chosen: list[ChosenPlugin]) -> PluginSet:
        """The set in force if it is the same, or else a new one. The server's `model` is empty."""
        current = self._current.get(model)
        if current and current.chosen == chosen:
            return current
        instances: dict[str, Plugin] = {}
        try:
            for one in chosen:
                storage = PluginStorage(self._database, model, one.name, one.plugin_class)
                instances[one.name] = one.plugin_class(one.settings, storage)
        except Exception as error:
            raise SetupError(f"Plugin `{one.name}` did not start: {type(error).__name__}: {error}") from None
        finally:
            hooks = HookRunner(instances)
            self._others.append(hooks)
        return PluginSet(chosen, instances, hooks)

    def commit(self, sets: dict[str, PluginSet]) -> None:
        known = [*self._others, *(one.hooks for one in self._current.values())]
        self._current = sets
        current = [one.hooks for one in sets.values()]
        self._others = [hooks for hooks in known if hooks not in current]

    def collect(self) -> None:
        """Call this whenever a request has ended, or a model has been loaded."""
        if self._is_changing or not self._others:
            return
        for hooks in set(self._others).difference(self._in_use()):
            self._others.remove(hooks)
            self._tasks.spawn(hooks.notify("teardown"))

    async def forget(self, erasure: Erasure) -> list[RequestError]:
        """Tell every instance that has not been torn down. Returns their failures."""
        runners = dict.fromkeys([*(one.hooks for one in self._current.values()), *self._others])
        return [failure for hooks in runners for failure in await hooks.notify("forget", erasure=erasure)]

    async def close(self) -> None:
        self._in_use = tuple
        self.commit({})
        self.collect()
        await self._tasks.wait(TEARDOWN_SECONDS)
        await self._tasks.cancel()
