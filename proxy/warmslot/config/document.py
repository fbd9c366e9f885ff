"""A YAML file as plain data that remembers its line numbers."""

import codecs
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from warmslot.errors import SetupError

KeyPath: TypeAlias = tuple[str | int, ...]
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

    @classmethod
    def read(cls, path: Path) -> "Document":
        document = cls(path)
        try:
            root = yaml.compose(_decode(path.read_bytes()), yaml.SafeLoader)
            document.data = (document._convert(root, ()) if root else None) or {}
        except OSError as error:
            raise SetupError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise SetupError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8.") from None
        except yaml.YAMLError as error:
            raise SetupError(_describe_syntax(path, error)) from None
        except RecursionError:
            raise SetupError(f"{path}: the values are nested too deeply, or contain themselves") from None
        return document

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent if self.path else Path.cwd()

    def mistake(self, at: Sequence[str | int], message: str) -> SetupError:
        keys = tuple(at)
        known = (keys[:length] for length in range(len(keys), 0, -1) if keys[:length] in self.lines)
        place = f"{self.path}:{self.lines.get(next(known, ()), 1)}: " if self.path else ""
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
        return SetupError(f"{place}{name}: {message}" if name else f"{place}{message}")

    def validate(self, schema: type[M], data: Any, *places: KeyPath) -> M:
        """Check data that was merged from `places`. A mistake is reported at the first place that has it."""
        try:
            return schema.model_validate(data, context={"folder": self.folder})
        except ValidationError as error:
            reports = [str(self._report(details, places or ((),))) for details in error.errors()]
            raise SetupError("\n".join(dict.fromkeys(reports))) from None

    def _report(self, details: ErrorDetails, places: Sequence[KeyPath]) -> SetupError:
        keys = details["loc"]
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "mistake_at":
            keys += (details["ctx"]["key"],)
        elif details["type"] == "missing":
            message = "this key is required"
        elif details["type"] in ("model_type", "dict_type"):
            message = "expected lines of `key: value` here"
        place = next((place for place in places if (*place, *keys[:1]) in self.lines), places[-1])
        return self.mistake((*place, *keys), message)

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
        return _VARIABLE.sub(lambda match: self._variable(match, at), node.value)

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
            self.lines[(*at, key)] = key_node.start_mark.line + 1
            if key in own:
                raise self.mistake((*at, key), "this key is given twice")
            own[key] = self._convert(value_node, (*at, key))
        return merged | own

    def _variable(self, match: re.Match[str], at: KeyPath) -> str:
        escaped, name, fallback = match.groups()
        if escaped:
            return match[0][1:]
        value = os.environ.get(name) if fallback is None else os.environ.get(name) or fallback
        if value is None:
            raise self.mistake(at, f"the environment variable {name} is not set")
        return value


def _decode(raw: bytes) -> str:
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    # Text pasted from a web page has no-break spaces, which YAML would take as part of a key or a value.
    return _STRUCTURAL_SPACE.sub(lambda match: match[0].replace("\xa0", " "), text)


def _describe_syntax(path: Path, error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return f"{path}: not valid YAML: {str(error).splitlines()[0]}"
    problem = error.problem or ""
    if "'\\t'" in problem:
        problem += ". Indent with spaces, not tabs."
    elif error.context and error.context_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return f"{path}:{error.problem_mark.line + 1}: not valid YAML: {problem}"
