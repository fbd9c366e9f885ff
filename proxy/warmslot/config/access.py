"""An entry of `api_keys`."""

import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, StringConstraints

from warmslot.config.values import Count
from warmslot.strict import StrictModel

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _one_line(name: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError("a name can't hold line breaks or other control characters")
    return name


class KeyEntry(StrictModel):
    key: Annotated[Word, Field(repr=False)]
    """The secret."""
    name: Annotated[Word, Field(max_length=100), AfterValidator(_one_line)] | None = None
    """What records, logs and usage show. By default `unnamed-` and 8 digits of the key's SHA-256."""
    admin: bool = False
    """Whether it may use `/admin/...` and `/metrics`."""
    scope: Word | None = None
    """Keys with the same scope share a cache. By default, each has its own."""
    max_concurrent: Count | None = None
    """POST requests that may run or wait at once."""
    requests_per_minute: Count | None = None
    """POST requests. A minute's worth may come at once."""
    tokens_per_day: Count | None = None
    """Evaluated and generated tokens, from midnight UTC."""
    weight: Annotated[float, Field(ge=0.01, le=1000)] = 1
    """Its share of a busy model's work, from 0.01 to 1000."""


def _entry(value: Any) -> str | KeyEntry:
    """A union would report each mistake twice, once for each form."""
    if isinstance(value, dict | KeyEntry):
        return KeyEntry.model_validate(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("expected a key that is not empty, or lines that include `key: ...`")
    return str(value).strip()


ApiKey = Annotated[str | KeyEntry, PlainValidator(_entry, json_schema_input_type=str | KeyEntry)]
