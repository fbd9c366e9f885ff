"""Giving a plugin's name to its failures, and to the time that it takes."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType

from warmslot.errors import MisuseError, RequestError
from warmslot.plugin import BufferingWatcher, Delta, Stop, Watcher
from warmslot.plugin_manager.trace import note_failure

log = logging.getLogger(__name__)


class PluginError(RequestError):
    def __init__(self, plugin: str, hook: str, cause: Exception) -> None:
        # The cause's text may quote a prompt, so only the operator's log gets it.
        message = f"Plugin `{plugin}` failed in {hook} with {type(cause).__name__}. The log has the details."
        super().__init__(message, status=500, code="plugin_error")
        note_failure(cause)
        log.error("Plugin `%s` failed in %s", plugin, hook, exc_info=cause)


@dataclass(slots=True)
class Blaming:
    """Around a plugin's code. It counts the time, and gives a failure the plugin's name."""

    seconds: defaultdict[str, float]
    plugin: str
    hook: str

    _started: float = 0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.seconds[self.plugin] += time.perf_counter() - self._started
        if isinstance(error, Exception) and not isinstance(error, RequestError):
            raise PluginError(self.plugin, self.hook, error) from None


@dataclass(slots=True)
class GuardedWatcher:
    watch: Watcher
    plugin: str

    seconds: defaultdict[str, float]
    """Where its time is counted, under the plugin's name."""

    @property
    def keeps_raw(self) -> bool:
        return isinstance(self.watch, BufferingWatcher) and self.watch.keeps_raw


def run_watchers(watchers: Sequence[GuardedWatcher], delta: Delta) -> Stop | None:
    """Returns the first `Stop`. This runs for every token, so it does in one loop what `Blaming` would do for each."""
    first = None
    started = time.perf_counter()
    for watcher in watchers:
        if delta.finish_reason and delta.is_empty and not isinstance(watcher.watch, BufferingWatcher):
            continue
        try:
            if stop := watcher.watch(delta):
                if not isinstance(stop, Stop):
                    raise wrong_result("the watcher from `watch_reply`", Stop, stop)
                first = first or stop
        except RequestError:
            raise
        except Exception as error:
            raise PluginError(watcher.plugin, "watch_reply", error) from None
        now = time.perf_counter()
        watcher.seconds[watcher.plugin] += now - started
        started = now
    return first


def wrong_result(source: str, expected: type, result: object) -> MisuseError:
    wanted = "None" if expected is NoneType else f"{expected.__name__} or None"
    advice = " Make changes in place, and refuse with `RequestError`." if expected in (NoneType, Stop) else ""
    return MisuseError(f"{source} must return {wanted}, not {type(result).__name__}.{advice}")
