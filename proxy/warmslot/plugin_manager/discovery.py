"""Which plugins each model gets, in what order, with what settings."""

import importlib.util
import sys
import typing
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import pluggy
import xxhash

from warmslot.config.document import Document, KeyPath
from warmslot.config.schema import Config
from warmslot.plugin import Plugin, Settings
from warmslot.plugin_manager.hook_runner import plugin_manager
from warmslot.strict import ConfigPath, StrictModel, suggest
from warmslot_plugins import BUILT_IN

ENTRY_POINT_GROUP = "warmslot.plugins"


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
    named = {
        *BUILT_IN,
        *config.plugins,
        *(name for model in config.models.values() for name in model.plugins),
    }
    for index, name in enumerate(config.plugin_order):
        if name not in named:
            raise document.mistake(("plugin_order", index), f"unknown plugin. {suggest(name, named)}")
    return {model: _for_model(model, config, document) for model in config.models}


def _for_model(model: str, config: Config, document: Document) -> list[ChosenPlugin]:
    overrides = config.models[model].plugins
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
            raise document.mistake(places[-1], str(error)) from None
        if host.enabled:
            settings = document.validate(settings_class(plugin_class), entry, *places)
            chosen.append(ChosenPlugin(name, plugin_class, settings, origin, bool(places)))
    return chosen


def find_plugin(name: str, path: Path | None) -> tuple[type[Plugin], str]:
    if path is None and name in BUILT_IN:
        return BUILT_IN[name], "built in"
    installed = {} if path else {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if path is None and name not in installed:
        raise LookupError(f"no such plugin, and no `path`. {suggest(name, [*BUILT_IN, *installed])}")
    origin = str(path) if path else installed[name].value
    try:
        found = _import_file(path) if path else installed[name].load()
        check_plugin(found)
    except Exception as error:
        raise LookupError(f"can't load {origin}: {type(error).__name__}: {error}") from None
    return found, origin


def _import_file(path: Path) -> type[Plugin]:
    # Named by content, so that models share one import, and an edited file is imported anew.
    source = path.read_bytes()
    name = f"warmslot_plugin_{xxhash.xxh3_64_hexdigest(bytes(path) + source)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_loader(name, None)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    classes = [
        value
        for value in vars(sys.modules[name]).values()
        if isinstance(value, type) and issubclass(value, Plugin) and value.__module__ == name
    ]
    if len(classes) != 1:
        raise TypeError(f"the file must define one subclass of warmslot.plugin.Plugin, not {len(classes)}")
    return classes[0]


def check_plugin(found: object) -> None:
    if not (isinstance(found, type) and issubclass(found, Plugin)):
        raise TypeError("it is not a subclass of warmslot.plugin.Plugin")
    if not issubclass(settings_class(found), Settings):
        raise TypeError("its `settings` must be annotated with a subclass of warmslot.plugin.Settings")
    manager = plugin_manager()
    try:
        manager.register(object.__new__(found))
    except pluggy.PluginValidationError as error:
        raise TypeError(" ".join(str(error).splitlines()[1:])) from None
    for name, caller in vars(manager.hook).items():
        if not caller.has_spec():
            known = [known for known, caller in vars(manager.hook).items() if caller.has_spec()]
            raise TypeError(f"`{name}` is not a hook. {suggest(name, known)}")
