"""Which plugins each model gets, in what order, with what settings."""

import threading
import typing
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import cachetools
import pluggy

from warmslot.config.document import Document, KeyPath
from warmslot.config.schema import Config
from warmslot.plugin import Plugin, Settings
from warmslot.plugin_manager.checks import check_class, check_module
from warmslot.plugin_manager.hook_runner import plugin_manager
from warmslot.plugin_manager.imports import import_file, import_installed
from warmslot.strict import ConfigPath, StrictModel, suggest
from warmslot_plugins import BUILT_IN, SAFEGUARDS

ENTRY_POINT_GROUP = "warmslot.plugins"
SERVER_HOOKS = ("register_routes", "register_dialects", "authenticate", "call_ended")


@dataclass(frozen=True)
class ChosenPlugin:
    name: str
    plugin_class: type[Plugin]
    settings: Settings
    origin: str

    is_named: bool
    """Whether the configuration names it. A built-in is on without that."""


class _HostKeys(StrictModel):
    """The keys of a plugin's entry that are not its settings."""

    enabled: bool = True
    path: ConfigPath | None = None


def settings_class(plugin_class: type[Plugin]) -> type[Settings]:
    return typing.cast("type[Settings]", typing.get_type_hints(plugin_class)["settings"])


def installed_plugins() -> dict[str, str]:
    """The names that packages offer, each with the object that it points at."""
    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def choose_plugins(config: Config, document: Document) -> dict[str, list[ChosenPlugin]]:
    """For each model."""
    named = {
        *BUILT_IN,
        *config.plugins,
        *(name for model in config.models.values() for name in model.plugins),
    }
    for index, name in enumerate(config.plugin_order):
        if name not in named:
            raise document.mistake(("plugin_order", index), f"unknown plugin. {suggest(name, named)}")
    plain = [name for name, model in config.models.items() if not model.plugins]  # A folder may hold hundreds.
    usual = dict.fromkeys(plain, _choose(plain[0], config, document)) if plain else {}
    return {model: usual[model] if model in usual else _choose(model, config, document) for model in config.models}


def choose_server_plugins(config: Config, document: Document) -> list[ChosenPlugin]:
    return _choose("", config, document)


def _choose(model: str, config: Config, document: Document) -> list[ChosenPlugin]:
    overrides = config.models[model].plugins if model in config.models else {}
    # Others come before the built-ins, which must see a request as the model will.
    others = [name for name in (*config.plugins, *overrides) if name not in BUILT_IN]
    chosen = []
    for name in dict.fromkeys((*config.plugin_order, *others, *BUILT_IN)):
        if name not in BUILT_IN and name not in others:
            continue
        places: list[KeyPath] = [("models", model, "plugins", name)] if name in overrides else []
        places += [("plugins", name)] if name in config.plugins else []
        entry = config.plugins.get(name, {}) | overrides.get(name, {})
        own = {key: entry.pop(key) for key in _HostKeys.model_fields if key in entry}
        host = document.validate(_HostKeys, own, *places)
        try:
            plugin_class, origin = find_plugin(name, host.path)
        except LookupError as error:
            if not model:
                continue  # Its `path` may be given under each model.
            raise document.mistake(places[-1], str(error)) from None
        is_server_wide = not hooks_of(plugin_class).keys().isdisjoint(SERVER_HOOKS)
        if host.enabled and is_server_wide and name not in (*config.plugins, *BUILT_IN):
            raise document.mistake(places[0], "it has server-wide hooks, so name it under the top-level `plugins`")
        if host.enabled and (model or is_server_wide):
            settings = document.validate(settings_class(plugin_class), entry, *places)
            chosen.append(ChosenPlugin(name, plugin_class, settings, origin, bool(places)))
        elif model and name in SAFEGUARDS:
            settings = document.validate(settings_class(SAFEGUARDS[name]), entry, *places)
            chosen.append(ChosenPlugin(name, SAFEGUARDS[name], settings, "off, but for its limits", is_named=False))
    return chosen


def find_plugin(name: str, path: Path | None) -> tuple[type[Plugin], str]:
    if path is None and name in BUILT_IN:
        return BUILT_IN[name], "built in"
    installed = {} if path else {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if path is None and name not in installed:
        raise LookupError(f"no such plugin, and no `path`. {suggest(name, [*BUILT_IN, *installed])}")
    origin = str(path) if path else installed[name].value
    try:
        found = _class_in(path) if path else import_installed(installed[name])
        plugin_class = check_plugin(found)
    except Exception as error:
        raise LookupError(f"can't load {origin}: {type(error).__name__}: {error}") from None
    return plugin_class, origin


def _class_in(path: Path) -> type[Plugin]:
    module = import_file(path)
    check_module(module)
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Plugin) and value.__module__ == module.__name__
    ]
    if len(classes) != 1:
        raise TypeError(f"the file must define one subclass of warmslot.plugin.Plugin, not {len(classes)}")
    return classes[0]


def check_plugin(found: object) -> type[Plugin]:
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise TypeError("it is not a subclass of warmslot.plugin.Plugin")
    if not issubclass(settings_class(found), Settings):
        raise TypeError("its `settings` must be annotated with a subclass of warmslot.plugin.Settings")
    check_class(found, hooks_of(found))
    return found


@cachetools.cached(cachetools.LRUCache(256), lock=threading.Lock())
def hooks_of(plugin_class: type[Plugin]) -> dict[str, pluggy.HookImpl]:
    manager = plugin_manager()
    try:
        manager.register(object.__new__(plugin_class))
    except pluggy.PluginValidationError as error:
        raise TypeError(" ".join(str(error).splitlines()[1:])) from None
    return {name: impl for name, caller in vars(manager.hook).items() for impl in caller.get_hookimpls()}
