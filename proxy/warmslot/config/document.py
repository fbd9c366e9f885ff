"""A YAML file as plain data that remembers its line numbers."""

import codecs
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from warmslot.config.mistakes import ConfigError, KeyPath, Mistake
from warmslot.config.schema import REQUIRED
from warmslot.config.values import without_comments
from warmslot.errors import SetupError

__all__ = ["Document", "KeyPath", "read_text"]

M = TypeVar("M", bound=BaseModel)

MAX_VALUES = 100_000
_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_TYPED = re.compile(r"true|false|-?(0|[1-9][0-9]{0,18})(\.[0-9]+(e[-+][0-9]+)?)?", re.IGNORECASE)
_STRUCTURAL_SPACE = re.compile(r"^[ \xa0-]*(?:[\w.-]+:[ \xa0]*)?", re.MULTILINE)
_MERGE_TAG = "tag:yaml.org,2002:merge"


@dataclass
class Document:
    path: Path | None = None
    data: Any = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)
    """Those that did not stop the reading."""
    notes: list[Mistake] = field(default_factory=list)
    """What the operator should know, though it stops nothing."""
    args: dict[KeyPath, list[str]] = field(default_factory=dict)
    """The flags that each entry gives its servers."""
    is_ours: bool = True
    """In another program's file, `${NAME}` is not ours to expand."""

    @classmethod
    def parse(cls, path: Path, text: str, *, is_ours: bool = True) -> "Document":
        document = cls(path, is_ours=is_ours)
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            document.data = (document._convert(root, ()) if root else None) or {}
        except yaml.YAMLError as error:
            raise SetupError(_describe_syntax(path, error)) from None
        except RecursionError:
            raise SetupError(f"{path}: the values are nested too deeply, or contain themselves") from None
        return document

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent if self.path else Path.cwd()

    def place(self, at: Sequence[str | int], message: str) -> Mistake:
        keys = tuple(at)
        known = (keys[:length] for length in range(len(keys), 0, -1) if keys[:length] in self.lines)
        return Mistake(keys, message, str(self.path or ""), self.lines.get(next(known, ()), 1))

    def mistake(self, at: Sequence[str | int], message: str) -> ConfigError:
        return ConfigError([self.place(at, message)])

    def validate(self, schema: type[M], data: Any, *places: KeyPath) -> M:
        """Check data that was merged from `places`. A mistake is reported at the first place that has it."""
        try:
            return schema.model_validate(data, context={"folder": self.folder})
        except ValidationError as error:
            raise ConfigError(self._report(details, places or ((),)) for details in error.errors()) from None

    def _report(self, details: ErrorDetails, places: Sequence[KeyPath]) -> Mistake:
        keys = details["loc"]
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "mistake_at":
            keys += details["ctx"]["keys"]
        elif details["type"] == "missing":
            message = REQUIRED
        elif details["type"] in ("model_type", "dict_type"):
            message = "expected lines of `key: value` here"
            if keys == ("models",):
                message += ". A folder goes in `models_dir`."
        place = next((place for place in places if (*place, *keys[:1]) in self.lines), places[-1])
        return self.place((*place, *keys), message)

    def _convert(self, node: yaml.Node, at: KeyPath) -> Any:
        self.lines.setdefault(at, node.start_mark.line + 1)
        if len(self.lines) > MAX_VALUES:
            raise self.mistake(at[:1], f"the file expands to more than {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, at)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*at, index)) for index, item in enumerate(node.value)]
        if node.tag.endswith(":null"):
            return None
        # Fewer spellings than YAML 1.1 are typed, so that `on`, `no` and `007` reach a flag as they are.
        if not node.tag.endswith(":str") and _TYPED.fullmatch(node.value):
            return json.loads(node.value.lower())
        text = _command_text(node) if self._is_command(at) else node.value
        return _VARIABLE.sub(lambda match: self._variable(match, at), text) if self.is_ours else text

    def _is_command(self, at: KeyPath) -> bool:
        return at[-1:] == ("args",) and "plugins" not in at if self.is_ours else at[-1:] == ("cmd",)

    def _convert_mapping(self, node: yaml.MappingNode, at: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(key_node.value)
            if key_node.tag == _MERGE_TAG:
                sources = self._convert(value_node, at)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise self.mistake(at, "`<<` takes an alias of a mapping")
                    merged = source | merged
                continue
            if key.startswith("x-") and (not at or (len(at) == 2 and at[0] == "models")):
                continue  # It is there to hold anchors.
            self.lines[(*at, key)] = key_node.start_mark.line + 1
            if key in own:
                self.mistakes.append(self.place((*at, key), "this key is given twice"))
            own[key] = self._convert(value_node, (*at, key))
        return merged | own

    def _variable(self, match: re.Match[str], at: KeyPath) -> str:
        escaped, name, fallback = match.groups()
        if escaped:
            return match[0][1:]
        value = os.environ.get(name) if fallback is None else os.environ.get(name) or fallback
        if value is None:
            self.mistakes.append(self.place(at, f"the environment variable {name} is not set"))
        return "0" if value is None else value


def _command_text(node: yaml.Node) -> str:
    """Without its comments. After `>`, YAML would join a comment's line to the flags that follow it."""
    start = node.start_mark
    end = node.end_mark
    if isinstance(node, yaml.ScalarNode) and node.style == ">" and start.buffer and "#" in node.value:
        return without_comments(start.buffer[start.pointer : end.pointer].partition("\n")[2])
    return without_comments(node.value)


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
    # Text pasted from a web page has no-break spaces, which YAML would take as part of a key or a value.
    return _STRUCTURAL_SPACE.sub(lambda match: match[0].replace("\xa0", " "), text)


def _describe_syntax(path: Path, error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return f"{path}: not valid YAML: {str(error).splitlines()[0]}"
    problem = error.problem or ""
    if "'\\t'" in problem:
        problem += ". Indent with spaces, not tabs."
    elif "'`'" in problem:
        problem += ". Remove the lines of ``` around the text."
    elif error.context and error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"{path}:{error.problem_mark.line + 1}: not valid YAML: {problem}"
