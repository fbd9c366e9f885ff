"""Rewrite the generated parts of the manual from the source's docstrings and help texts."""

import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from warmslot.cli import app, drop_in
from warmslot.cli.json_schema import attribute_docstrings
from warmslot.config import flag_keys
from warmslot.config.access import KeyEntry
from warmslot.config.schema import GB, MB, Config, ModelConfig
from warmslot.config.values import Size
from warmslot.plugin_manager.discovery import settings_class
from warmslot_plugins import BUILT_IN

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- scripts/reference.py writes the rest of this page. -->\n"

SECTIONS: dict[str, type[BaseModel]] = {"Top level": Config, "A model": ModelConfig, "An API key": KeyEntry}
GUIDES = {
    "parameters": "models.md#names-and-aliases",
    "files": "repairs.md#files-and-media",
    "images": "images.md",
    "summaries": "prefixes.md#summaries",
    "volatile_text": "prefixes.md#volatile_text",
    "canonicalize": "prefixes.md#canonicalize",
    "repair": "repairs.md#options-tools-and-constraints",
    "overflow": "guards.md#overflow",
    "loop_guard": "guards.md#loop_guard",
    "tool_calls": "guards.md#tool_calls",
    "control_tokens": "guards.md#control_tokens",
    "affinity": "slots.md#scheduling",
    "fair_share": "access.md#fair-shares",
    "ollama": "ollama.md",
}
SHARED_BY = 4
"""An option that this many commands have is described once."""


class Entry(NamedTuple):
    name: str
    meaning: str
    default: str = ""


def configuration() -> Iterator[str]:
    for title, model in SECTIONS.items():
        yield from (f"## {title}", _list(_keys(model)))
    yield from ("## Built-in plugins", "They run in this order.")
    for name, plugin in BUILT_IN.items():
        summary = str(inspect.getdoc(inspect.getmodule(plugin))).partition("\n")[0]
        yield from (f"### `{name}`", f"{summary} ([Guide]({GUIDES[name]}))")
        if rows := list(_keys(settings_class(plugin))):
            yield _list(rows)


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[Entry]:
    descriptions = attribute_docstrings(model)
    for name, field in model.model_fields.items():
        kinds = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
        if inner := next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)), None):
            yield from _keys(inner, f"{prefix}{name}.")
        else:
            meaning = _described(descriptions.get(name), f"{model.__name__}.{name}")
            yield Entry(f"{prefix}{name}", meaning, _default(field))


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required() or field.default_factory or value is None:
        return ""
    if get_args(Size)[-1] in field.metadata:
        return f"{value // GB}GB" if value % GB == 0 else f"{value // MB}MB"
    return json.dumps(value) if isinstance(value, bool) else str(value)


def commands() -> Iterator[str]:
    root = typer.main.get_command(app)
    found = dict(_commands(root))
    takers: defaultdict[Entry, list[str]] = defaultdict(list)
    for name, command in found.items():
        for option in _options(command):
            takers[option].append(name)
    shared = {option: names for option, names in takers.items() if len(names) >= SHARED_BY}
    common = [
        option._replace(meaning=f"{option.meaning} For {_which(names, found)}.") for option, names in shared.items()
    ]
    yield from ("## `warmslot`", _list(_options(root)), "## Common options", _list(common))
    first_with: dict[tuple[Entry, ...], str] = {}
    for name, command in found.items():
        summary = (command.help or "").partition("\n\n")[0]
        yield from (f"## `warmslot {name}`", _described(summary, name))
        own = tuple(option for option in _options(command) if option not in shared)
        first = first_with.setdefault(own, name)
        if len(own) > 1 and first != name:
            yield f"Its options are those of `{first}`."
        elif own:
            yield _list(own)
    yield from ("## `warmslot-server`", _described(inspect.getdoc(drop_in.main), "warmslot-server"))
    for treatment, reasons in {"have no effect": flag_keys.NEEDLESS, "are refused": flag_keys.REFUSED}.items():
        yield f"These flags {treatment}, here and in `args`:"
        yield _list(Entry(", ".join(flags), f"{reason}.") for flags, reason in reasons.items())


def _which(names: Collection[str], everyone: Iterable[str]) -> str:
    others = [name for name in everyone if name not in names]
    opening, listed = ("every command but ", others) if len(others) < len(names) else ("", names)
    return opening + ", ".join(f"`{name}`" for name in listed)


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{word} ")
        else:
            yield f"{prefix}{word}", command


def _options(command: Any) -> Iterator[Entry]:
    for option in command.params:
        value = option.metavar or option.name.upper()
        if option.opts[0].startswith("-"):
            spelling = ", ".join(option.opts) + ("" if option.is_flag else f" {value}")
        else:
            spelling = value + ("..." if option.nargs == -1 else "")
        yield Entry(spelling, _described(option.help, f"{command.name} {spelling}"), str(option.default or ""))


def _described(text: str | None, what: str) -> str:
    if not text:
        raise LookupError(f"{what} needs a docstring or a help text.")
    return " ".join(text.split())


def _list(entries: Iterable[Entry]) -> str:
    lines = (f"- `{name}`{default and f' (`{default}`)'}: {meaning}" for name, meaning, default in entries)
    return "\n".join(lines)


PAGES: dict[str, Callable[[], Iterator[str]]] = {"configuration.md": configuration, "commands.md": commands}


def current(page: str) -> str:
    """The page as it should be: what was written by hand, and then the reference."""
    by_hand = (DOCS / page).read_text().partition(MARK)[0]
    return by_hand + MARK + "".join(f"\n{block}\n" for block in PAGES[page]())


if __name__ == "__main__":
    for page in PAGES:
        (DOCS / page).write_text(current(page))
