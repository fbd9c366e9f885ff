"""The configuration as a JSON Schema, for editors."""

import ast
import contextlib
import inspect
import itertools
import textwrap
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from warmslot.config.schema import Config
from warmslot.config.values import Address
from warmslot.plugin import JSON, Plugin
from warmslot.plugin_manager.discovery import settings_class

_HOST_KEYS = {
    "enabled": {"type": "boolean"},
    "path": {"type": "string", "description": "The Python file that defines the plugin."},
}
_ANY_PLUGIN = {"type": ["object", "boolean", "null"]}
# Any value may be left empty, or come from the environment.
_DEFERRED = [{"type": "null"}, {"type": "string", "pattern": r"\$\{\w+"}]


def json_schema(plugins: Mapping[str, type[Plugin]]) -> JSON:
    settings = {name: settings_class(plugin) for name, plugin in plugins.items()}
    models: set[type[BaseModel]] = {Config, *settings.values()}
    references, document = models_json_schema([(model, "validation") for model in models], schema_generator=_Generator)
    definitions = document["$defs"]

    def definition(model: type[BaseModel]) -> JSON:
        found: JSON = definitions[references[model, "validation"]["$ref"].rpartition("/")[2]]
        return found

    entries = {}
    for name, model in settings.items():
        # A model's entry may give only some keys, and leave the rest to the top-level one.
        own = {key: value for key, value in definition(model).items() if key != "required"}
        entries[name] = {
            "anyOf": [own | {"properties": own["properties"] | _HOST_KEYS}, {"type": "boolean"}, *_DEFERRED]
        }
    root = definition(Config)
    section = {"type": ["object", "null"], "properties": entries, "additionalProperties": _ANY_PLUGIN}
    for holder in (root, definitions["ModelConfig"]):
        holder["properties"]["plugins"] = {"$ref": "#/$defs/plugins"}
    return {
        "$schema": _Generator.schema_dialect,
        **root,
        "title": "Warmslot",
        "$defs": definitions | {"plugins": section},
    }


class _Generator(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        descriptions = attribute_docstrings(schema["cls"])
        for name, field in result.get("properties", {}).items():
            about = {key: field.pop(key) for key in ("default", "title", "description") if key in field}
            about |= {"description": descriptions[name]} if name in descriptions else {}
            result["properties"][name] = {"anyOf": [field, *_DEFERRED], **about}
        return result

    def encode_default(self, dft: Any) -> Any:
        return str(dft) if isinstance(dft, Address) else super().encode_default(dft)


def attribute_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """pydantic can read these too, but only at import, where every start would pay for it."""
    bases = (base for base in reversed(model.__mro__) if getattr(base, "model_fields", None))
    return {name: text for base in bases for name, text in _own_docstrings(base).items()}


def _own_docstrings(model: type) -> dict[str, str]:
    with contextlib.suppress(OSError, TypeError):
        match ast.parse(textwrap.dedent(inspect.getsource(model))).body:
            case [ast.ClassDef(body=body)]:
                return {
                    ast.unparse(field.target): inspect.cleandoc(str(after.value.value))
                    for field, after in itertools.pairwise(body)
                    if isinstance(field, ast.AnnAssign)
                    and isinstance(after, ast.Expr)
                    and isinstance(after.value, ast.Constant)
                }
    return {}
