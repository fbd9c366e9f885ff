"""Checking a translated API's body with pydantic, and wording its errors as the edge's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NoReturn, Self, get_args

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from warmslot.plugin import JSON
from warmslot.validation.fields import invalid

_PROBLEMS = {
    "missing": "is required",
    "string_type": "must be a string",
    "int_type": "must be a whole number",
    "bool_type": "must be true or false",
    "list_type": "must be an array",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "literal_error": "must be {expected}",
    "too_short": "is empty",
    "too_long": "has more than the limit of {max_length} items",
    "string_too_long": "has more than the limit of {max_length} characters",
    "value_error": "{error}",
}

Whole = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and value % 1 == 0 else value)]


class Typed(BaseModel):
    """A JSON object, in which null means absent."""

    model_config = ConfigDict(extra="allow", strict=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def read(cls, body: JSON) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as failure:
            error = failure.errors()[0]
            problem = _PROBLEMS.get(error["type"], "is not valid").format_map(error.get("ctx", {}))
            raise invalid(_param(error), problem) from None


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


def _param(error: ErrorDetails) -> str:
    """The place as the client would write it, without the tags of `ByType`."""
    steps = (step for step in error["loc"] if not str(step).startswith("<"))
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
