"""The types from which the models of request bodies are made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from warmslot.errors import RequestError
from warmslot.plugin import Typed
from warmslot.validation.json_size import characters_in

MAX_INT = 2**31 - 1
MAX_NUMBER = 10**6
"""The server's floats have 32 bits, and must not overflow when it multiplies them."""


def invalid(param: str, problem: str) -> RequestError:
    """For what no model of the body can know, such as a number that is too high for the model in use."""
    return RequestError(f"`{param}` {problem}.", code="invalid_value", param=param)


def between(least: int, most: int) -> Any:
    return Field(ge=least, le=most)


def at_most(items: int) -> Any:
    return Field(max_length=items, fail_fast=True)


def or_string(spelt_out: Callable[[str], object]) -> BeforeValidator:
    """For a field in which a string is short for an array or an object."""
    return BeforeValidator(lambda value: spelt_out(value) if isinstance(value, str) else value)


def refused_if_set(problem: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _refuse(problem) if value else value)


def _refuse(problem: str) -> NoReturn:
    raise ValueError(problem)


WHOLE = BeforeValidator(lambda value: int(value) if type(value) is float and value.is_integer() else value)
"""Some languages write 3 as 3.0."""

Whole: TypeAlias = Annotated[int, WHOLE]
Count: TypeAlias = Annotated[int, between(0, MAX_INT), WHOLE]
CountOrNone: TypeAlias = Annotated[int, between(-1, MAX_INT), WHOLE]
"""The server takes -1 for "no limit", "all" or "the default"."""
Number: TypeAlias = Annotated[float, between(-MAX_NUMBER, MAX_NUMBER)]
TokenId: TypeAlias = Annotated[int, between(0, MAX_INT)]


@dataclass(frozen=True)
class Size:
    """Bounds the text in a value of any shape. pydantic's own `max_length` copies a string to count it."""

    limit: int

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        metadata = {"pydantic_js_updates": {"maxLength": self.limit}}
        return core_schema.no_info_before_validator_function(self.check, handler(source), metadata=metadata)

    def check(self, value: Any) -> Any:
        size = characters_in(value)
        if size > self.limit:
            raise ValueError(f"has {size} characters or tokens, and the limit is {self.limit}")
        return value


@dataclass(frozen=True)
class ByShape:
    """Discriminates a union by JSON's types, so that an error is about the member that the client meant."""

    expected: str

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        tags: dict[type, str] = {}
        choices = {}
        for member in get_args(union):
            shape = _shape(member)
            tags[shape] = f"<{shape.__name__}>"
            choices[tags[shape]] = handler.generate_schema(member)
        if float in tags:
            tags.setdefault(int, tags[float])
        return core_schema.tagged_union_schema(
            choices,
            lambda value: tags.get(type(value)),
            custom_error_type="shape",
            custom_error_message="must be {expected}",
            custom_error_context={"expected": self.expected},
        )


def _shape(annotation: Any) -> type:
    if get_origin(annotation) is Annotated:
        return _shape(get_args(annotation)[0])
    if get_origin(annotation) is Literal:
        return type(get_args(annotation)[0])
    shape: type = get_origin(annotation) or annotation
    return dict if issubclass(shape, Typed) else shape


class Unknown(Typed):
    """An object of a type that Warmslot does not serve."""

    type: str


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
            field = member.model_fields["type"]
            name = f"<{member.__name__}>"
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
