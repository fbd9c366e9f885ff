"""Whose rules apply to a request that changes hands: to another model, or to the plugins of a reload."""

from dataclasses import dataclass

from warmslot.plugin import Plugin, Record, Request
from warmslot.plugin_manager.hook_runner import HookRunner, is_built_in


@dataclass(frozen=True, slots=True)
class _Visit:
    model: str
    hooks: HookRunner

    started: HookRunner
    """Those of `hooks` that were told of the request."""


class Roster:
    """The plugins that one request has met. Each applies once, and each that saw the start sees the end.

    A plugin that two models have, with the same settings, has two instances. The first serves the whole request.
    """

    def __init__(self) -> None:
        self._visits: list[_Visit] = []
        self._excluded: tuple[type, ...] = ()
        """A request that a hook made is kept from that hook's plugin, or it might ask again without end."""

    @property
    def in_use(self) -> list[HookRunner]:
        return [visit.hooks for visit in self._visits]

    async def start(self, hooks: HookRunner, request: Request) -> None:
        """Show the request to the plugins of `request.model`, unless they have seen it."""
        if hooks in self.in_use:
            self._visits.sort(key=lambda visit: visit.hooks is hooks)  # The last is the one that answers.
            return
        self._excluded = request.made_by
        started = hooks.only(self._is_new) if self._visits or self._excluded else hooks
        self._visits.append(_Visit(request.model, hooks, started))
        await started.run("read_files", request=request)
        await started.run("request_started", request=request)

    def joined(self, hooks: HookRunner) -> HookRunner:
        """The answering model's `hooks`, with the rules that the request has brought along."""
        *earlier, last = self._visits
        if not (earlier or self._excluded):
            return hooks
        joined = hooks.only(lambda plugin: plugin in last.started.plugins)
        for visit in reversed(earlier):
            joined = joined.after(self._brought(visit, last))
        return joined

    async def end(self, record: Record) -> None:
        for visit in self._visits:
            await visit.started.notify("request_ended", record=record)

    def _is_new(self, plugin: Plugin) -> bool:
        if type(plugin) in self._excluded:
            return False
        return _is_bound(plugin) or not any(_has_twin(visit.started, plugin) for visit in self._visits)

    def _brought(self, visit: _Visit, last: _Visit) -> HookRunner:
        def applies(plugin: Plugin) -> bool:
            if _has_twin(last.hooks, plugin):
                return not _is_bound(plugin)
            # Of one model's earlier settings nothing is left, and a built-in serves only its own model.
            return visit.model != last.model and not is_built_in(plugin)

        return visit.started.only(applies)


def _is_bound(plugin: Plugin) -> bool:
    """Whether an instance learns about its own model, so that another model's can't stand in for it."""
    return is_built_in(plugin) or hasattr(plugin, "model_started") or hasattr(plugin, "configure_launch")


def _has_twin(hooks: HookRunner, plugin: Plugin) -> bool:
    return any(type(other) is type(plugin) and other.settings == plugin.settings for other in hooks.plugins)
