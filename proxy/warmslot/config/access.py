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
    name: Annotated[Word, Field(max_length=100), AfterValidator(_one_line)] | None = None
    """What records, logs and usage show for this key."""
    admin: bool = False
    scope: Word | None = None
    max_concurrent: Count | None = None
    requests_per_minute: Count | None = None
    tokens_per_day: Count | None = None
    """Evaluated and generated tokens, from midnight UTC."""
    weight: Annotated[float, Field(ge=0.01, le=1000)] = 1
    """Its share of a busy model's work."""


def _entry(value: Any) -> str | KeyEntry:
    """A union would report each mistake twice, once for each form."""
    if isinstance(value, dict | KeyEntry):
        return KeyEntry.model_validate(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("expected a key that is not empty, or lines that include `key: ...`")
    return str(value).strip()


ApiKey = Annotated[str | KeyEntry, PlainValidator(_entry, json_schema_input_type=str | KeyEntry)]
