"""Mistakes in a plugin's class that pluggy lets pass, and that would leave some of its code unused."""

import contextlib
import inspect
import typing
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType

import pluggy

from warmslot.plugin import Hooks, Model, Plugin
from warmslot.strict import suggest

HOOK_NAMES = tuple(name for name in vars(Hooks) if not name.startswith("_"))
_MARK = "warmslot_impl"
"""The attribute that pluggy's marker sets."""


def check_class(plugin_class: type[Plugin], impls: Mapping[str, pluggy.HookImpl]) -> None:
    for name, impl in impls.items():
        _check_hook(name, impl)
    for name in HOOK_NAMES:
        if name not in impls and callable(getattr(plugin_class, name, None)) and not _is_helper(plugin_class, name):
            raise TypeError(f"`{name}` has no `@hook`, so it would never be called")
    if inspect.iscoroutinefunction(plugin_class.setup):
        raise TypeError("`setup` must be a plain `def`. Await in `model_started`")
    if isinstance(getattr(plugin_class, "settings", None), type):
        raise TypeError("`settings` is assigned a class. Annotate it, with a colon in place of `=`")


def check_module(module: ModuleType) -> None:
    for name, value in vars(module).items():
        if inspect.isfunction(value) and hasattr(value, _MARK) and not _is_in_a_class(value, module):
            raise TypeError(f"the hook `{name}` is outside the plugin's class, so it would never be called")


def _check_hook(name: str, impl: pluggy.HookImpl) -> None:
    if impl.wrapper or impl.hookwrapper:
        raise TypeError(f"`{name}` is a wrapper. Hooks are awaited one by one, so none can wrap the others")
    if name not in HOOK_NAMES:
        if impl.optionalhook:
            return
        raise TypeError(f"`{name}` is not a hook. {suggest(name, HOOK_NAMES)}")
    spec = getattr(Hooks, name)
    if inspect.iscoroutinefunction(impl.function) and not inspect.iscoroutinefunction(spec):
        raise TypeError(f"`{name}` must be a plain `def`")
    given = typing.get_type_hints(spec)
    for parameter in inspect.signature(impl.function).parameters.values():
        if parameter.name not in given:
            continue
        if parameter.name not in impl.argnames:
            raise TypeError(f"`{name}` would not be given `{parameter.name}`, which has a default or follows `*`")
        wanted = typing.get_origin(given[parameter.name]) or given[parameter.name]
        if _rules_out(_annotated(parameter, impl), wanted):
            written = inspect.formatannotation(parameter.annotation)
            raise TypeError(f"`{name}` annotates `{parameter.name}` as {written}, but is given {wanted.__name__}")


def _annotated(parameter: inspect.Parameter, impl: pluggy.HookImpl) -> object:
    """A name that only a type checker can resolve stays a string."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        with contextlib.suppress(Exception):
            annotation = eval(annotation, inspect.unwrap(impl.function).__globals__)
    return typing.get_origin(annotation) or annotation


def _rules_out(annotation: object, wanted: type) -> bool:
    """Only a class that has nothing to do with the argument's does. A union, or a plugin's own protocol, may fit."""
    if not isinstance(annotation, type) or annotation.__module__ in ("typing", "types", "inspect"):
        return False
    if annotation in wanted.__mro__ or wanted in annotation.__mro__ or (annotation, wanted) == (float, int):
        return False
    if typing.Protocol in annotation.__bases__:
        return annotation is Model
    return wanted is Model or not issubclass(annotation, wanted)


def _is_helper(plugin_class: type[Plugin], name: str) -> bool:
    """One that another method calls may be older than the hook of its name."""
    methods = inspect.getmembers(plugin_class, inspect.isfunction)
    return any(name in _names_in(inspect.unwrap(method).__code__) for other, method in methods if other != name)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_in_a_class(function: object, module: ModuleType) -> bool:
    classes = filter(inspect.isclass, vars(module).values())
    return any(member is function for one in classes for member in vars(one).values())
