"""What Warmslot offers to programs, as flat lists of names. `tests/released.json` holds those of the releases."""

import inspect
import re
from pathlib import Path

import typer

import warmslot.plugin
import warmslot.testing
import warmslot_plugins
from warmslot.cli import app
from warmslot.config.schema import Config


def python_api():
    for module in (warmslot.plugin, warmslot.testing):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))


def _described(path, value):
    yield path
    if not getattr(value, "__module__", "").startswith("warmslot"):
        return
    if inspect.isfunction(value):
        for place, one in enumerate(inspect.signature(value).parameters.values()):
            yield f"{path}({one.name} at {place})" if one.kind is one.POSITIONAL_OR_KEYWORD else f"{path}({one.name})"
            if one.default is not one.empty:
                yield f"{path}({one.name} is optional)"
    elif inspect.isclass(value):
        for name in {*vars(value), *vars(value).get("__annotations__", ())}:
            if not name.startswith(("_", "model_")) or name in ("__init__", "model_started"):
                yield from _described(f"{path}.{name}", getattr(value, name, None))


def config_keys():
    models = {"": Config} | {
        name: one.__annotations__.get("settings") for name, one in warmslot_plugins.BUILT_IN.items()
    }
    for plugin, model in models.items():
        schema = model.model_json_schema() if model else {}
        for name, part in {"": schema, **schema.get("$defs", {})}.items():
            yield from (f"{plugin}/{name}/{key}" for key in ["", *part.get("properties", ())])


def commands(command=None, path="warmslot"):
    command = command or typer.main.get_command(app)
    yield path
    yield from (f"{path} {flag}" for one in command.params for flag in one.opts if flag.startswith("-"))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def error_codes():
    sources = (path for package in (warmslot, warmslot_plugins) for path in Path(package.__file__).parent.rglob("*.py"))
    return {code for path in sources for code in re.findall(r'\bcode="(\w+)"', path.read_text())}


def metrics(exposition):
    labels = (
        f"{name}{{{label}}}"
        for name, all_ in re.findall(r"^(\w+)\{(.*)\}", exposition, re.M)
        for label in re.findall(r'(\w+)="', all_)
    )
    return {*re.findall(r"^# TYPE (\w+ \w+)", exposition, re.M), *labels, *re.findall(r'state="\w+"', exposition)}


def fields(value, path=""):
    if isinstance(value, list):
        return {name for item in value for name in fields(item, f"{path}[]")}
    members = value.items() if isinstance(value, dict) and not path.endswith(("events", "plugin_seconds")) else ()
    return {path, *(name for key, item in members for name in fields(item, f"{path}.{key}"))}
