"""Rewrite the generated parts of the manual from the source's docstrings and help texts."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, get_args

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


def configuration() -> Iterator[str]:
    for title, model in SECTIONS.items():
        yield from (f"## {title}", _table(("Key", "Default", "Meaning"), _keys(model)))
    yield from ("## Built-in plugins", "In the order in which they run.")
    for name, plugin in BUILT_IN.items():
        summary = str(inspect.getdoc(inspect.getmodule(plugin))).partition("\n")[0]
        yield from (f"### `{name}`", f"{summary} See [the guide]({GUIDES[name]}).")
        if rows := list(_keys(settings_class(plugin))):
            yield _table(("Setting", "Default", "Meaning"), rows)


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[Sequence[str]]:
    descriptions = attribute_docstrings(model)
    for name, field in model.model_fields.items():
        kinds = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
        if inner := next((kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, BaseModel)), None):
            yield from _keys(inner, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`", _default(field), _described(descriptions.get(name), f"{model.__name__}.{name}")


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required() or field.default_factory or value is None:
        return ""
    if get_args(Size)[-1] in field.metadata:
        return f"`{value // GB}GB`" if value % GB == 0 else f"`{value // MB}MB`"
    return f"`{json.dumps(value) if isinstance(value, bool) else value}`"


def commands() -> Iterator[str]:
    root = typer.main.get_command(app)
    found = {name: (command, list(_options(command, name))) for name, command in _commands(root, "warmslot")}
    uses = Counter(row for _, rows in found.values() for row in rows)
    shared = [row for row, count in uses.items() if count >= SHARED_BY]
    yield from ("## `warmslot`", _table(("Option", "Meaning"), _options(root, "warmslot")))
    yield from ("## Common options", _table(("Option", "Meaning"), shared))
    for name, (command, rows) in found.items():
        common = ", ".join(f"`{row[0].split()[0].strip('`,')}`" for row in rows if row in shared)
        yield f"## `{name}`"
        yield _described(command.help, name) + (f" Common options: {common}." if common else "")
        if own := [row for row in rows if row not in shared]:
            yield _table(("Option", "Meaning"), own)
    yield from ("## `warmslot-server`", _described(inspect.getdoc(drop_in.main), "warmslot-server"))
    yield _table(
        ("Flag", "Here and in `args`"),
        (
            (", ".join(f"`{flag}`" for flag in flags), f"{treatment}: {reason}.")
            for treatment, reasons in {"No effect": flag_keys.NEEDLESS, "Refused": flag_keys.REFUSED}.items()
            for flags, reason in reasons.items()
        ),
    )


def _commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{name} {word}")


def _options(command: Any, name: str) -> Iterator[tuple[str, str]]:
    for option in command.params:
        value = option.metavar or option.name.upper()
        if option.opts[0].startswith("-"):
            spelling = ", ".join(option.opts) + ("" if option.is_flag else f" {value}")
        else:
            spelling = value + ("..." if option.nargs == -1 else "")
        default = f" Default: `{option.default}`." if option.default else ""
        yield f"`{spelling}`", _described(option.help, f"{name} {spelling}") + default


def _described(text: str | None, what: str) -> str:
    if not text:
        raise LookupError(f"{what} needs a docstring or a help text.")
    return " ".join(text.split())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


PAGES: dict[str, Callable[[], Iterator[str]]] = {"configuration.md": configuration, "commands.md": commands}


def current(page: str) -> str:
    """The page as it should be: what was written by hand, and then the reference."""
    by_hand = (DOCS / page).read_text().partition(MARK)[0]
    return by_hand + MARK + "".join(f"\n{block}\n" for block in PAGES[page]())


if __name__ == "__main__":
    for page in PAGES:
        (DOCS / page).write_text(current(page))
