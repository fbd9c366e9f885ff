"""Types that the translated APIs share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NoReturn, get_args

import pydantic
from pydantic import BeforeValidator, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from warmslot.plugin import JSON, Typed

Whole = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and value % 1 == 0 else value)]


class Unknown(Typed):
    """An object of a type that Warmslot does not serve."""

    type: str


class SchemaFormat(Typed):
    type: Literal["json_schema"] = "json_schema"
    definition: JSON = Field(alias="schema")

    def for_chat(self) -> JSON:
        return {"type": "json_schema", "json_schema": {"schema": self.definition}}


@dataclass(frozen=True)
class ByType:
    """Discriminates a union by `type`. Unlike pydantic's own, it has a choice for any other type.

    That is `Unknown`, or else the `refusal`. An object with no type is the first member that has a default.
    """

    refusal: str = ""

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        names: dict[str | None, str] = {}
        choices = {"<other>": handler.generate_schema(self._other())}
        for member in get_args(union):
            field, name = member.model_fields["type"], f"<{member.__name__}>"
            choices[name] = handler.generate_schema(member)
            names |= dict.fromkeys(get_args(field.annotation), name)
            if not field.is_required():
                names.setdefault(None, name)

        def tag(value: Any) -> str:
            kind = value.get("type") if isinstance(value, dict) else ""
            return names.get(kind, "<other>") if isinstance(kind, str | None) else "<other>"

        return core_schema.tagged_union_schema(choices, tag)

    def _other(self) -> type[Typed]:
        if not self.refusal:
            return Unknown
        never = Annotated[str, BeforeValidator(lambda _: _refuse(self.refusal))]
        return pydantic.create_model("Refused", type=(never, ...), __base__=Typed)


def at_most(items: int) -> Any:
    return Field(max_length=items, fail_fast=True)


def or_string(spelt_out: Callable[[str], object]) -> BeforeValidator:
    """For a field in which a string is short for an array or an object."""
    return BeforeValidator(lambda value: spelt_out(value) if isinstance(value, str) else value)


def refused_if_set(problem: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _refuse(problem) if value else value)


def _refuse(problem: str) -> NoReturn:
    raise ValueError(problem)
