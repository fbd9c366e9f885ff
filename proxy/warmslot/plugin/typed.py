"""Checking a request's body with pydantic, and wording its errors as Warmslot's own."""

from typing import Any, Self

import pydantic
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from warmslot.errors import RequestError

_PROBLEMS = {
    "missing": "is required",
    "extra_forbidden": "is no field of this request",
    "string_type": "must be a string",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "bool_type": "must be true or false",
    "list_type": "must be an array",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "literal_error": "must be {expected}",
    "shape": "must be {expected}",
    "greater_than": "must be above {gt}",
    "greater_than_equal": "must be {ge} or more",
    "less_than_equal": "must be {le} or less",
    "too_short": "is empty",
    "too_long": "has too many items: the limit is {max_length}",
    "string_too_long": "has more than the limit of {max_length} characters",
    "value_error": "{error}",
}


class Typed(BaseModel):
    """A JSON object, in which null means absent. `read` raises a `RequestError` that names the field at fault."""

    model_config = ConfigDict(extra="allow", strict=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def read(cls, body: Any, within: str = "") -> Self:
        """`within` is the object's place, if it is only a part of the request."""
        try:
            return cls.model_validate(body)
        except ValidationError as failure:
            error = failure.errors()[0]
            problem = _PROBLEMS.get(error["type"], "is not valid").format_map(error.get("ctx", {}))
            param = _param(error, within)
            raise RequestError(f"`{param}` {problem}.", code="invalid_value", param=param) from None


def _param(error: ErrorDetails, within: str) -> str:
    """The place as the client would write it, without a union's <tags>."""
    steps = (step for step in error["loc"] if not str(step).startswith("<"))
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps)
    return (within + place).removeprefix(".")
