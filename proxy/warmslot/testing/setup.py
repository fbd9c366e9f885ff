"""The configuration that a harness runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from warmslot.config_loader import ConfigSource, ResolvedConfig
from warmslot.plugin import JSON, Plugin
from warmslot.plugin_manager.discovery import SERVER_HOOKS, ChosenPlugin, check_plugin, hooks_of, settings_class
from warmslot_plugins import BUILT_IN

Entry: TypeAlias = type[Plugin] | tuple[type[Plugin], Mapping[str, Any]]


def chosen_from(entries: Sequence[Entry], first_settings: Mapping[str, Any] | None) -> list[ChosenPlugin]:
    built_in = {kind: name for name, kind in BUILT_IN.items()}
    chosen: list[ChosenPlugin] = []
    for entry in entries:
        kind, given = entry if isinstance(entry, tuple) else (entry, None if chosen else first_settings)
        check_plugin(kind)
        name = built_in.get(kind, kind.__name__)
        if any(one.name == name for one in chosen):
            name += str(len(chosen))
        settings = settings_class(kind).model_validate(dict(given or {}))
        chosen.append(ChosenPlugin(name, kind, settings, "the test", is_named=True))
    return chosen


def resolved(config: Mapping[str, Any], models: Mapping[str, JSON], chosen: list[ChosenPlugin]) -> ResolvedConfig:
    """`chosen` are the first model's. Nothing is kept on disk, unless `config` has a `state_dir`."""
    data = dict(config)
    overrides = data.get("models", {})
    data["models"] = {name: models.get(name, {}) | overrides.get(name, {}) for name in {**models, **overrides}}
    if "state_dir" not in data:
        data["cache"] = data.get("cache", {}) | {"disk": 0}
    setup = ConfigSource(data=data).load()
    first = next(iter(models))
    server_wide = [one for one in chosen if not hooks_of(one.plugin_class).keys().isdisjoint(SERVER_HOOKS)]
    plugins = setup.plugins | {first: _joined(chosen, setup.plugins[first])}
    return replace(setup, plugins=plugins, server_plugins=_joined(server_wide, setup.server_plugins))


def _joined(chosen: list[ChosenPlugin], usual: list[ChosenPlugin]) -> list[ChosenPlugin]:
    """They come first, as if `plugin_order` named them. A built-in that is tested alone keeps its place."""
    tested = {one.name: one for one in chosen}
    if len(chosen) == 1 and any(one.name in tested for one in usual):
        return [tested.get(one.name, one) for one in usual]
    return [*chosen, *(one for one in usual if one.name not in tested)]
