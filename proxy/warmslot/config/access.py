"""An entry of `api_keys`."""

from typing import Annotated, Any

from pydantic import PlainValidator, StringConstraints

from warmslot.config.values import Count
from warmslot.strict import StrictModel

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class KeyEntry(StrictModel):
    key: Word
    admin: bool = False
    scope: Word | None = None
    max_concurrent: Count | None = None
    requests_per_minute: Count | None = None


def _entry(value: Any) -> str | KeyEntry:
    """A union would report each mistake twice, once for each form."""
    if isinstance(value, dict | KeyEntry):
        return KeyEntry.model_validate(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("expected a key that is not empty, or lines that include `key: ...`")
    return str(value).strip()


ApiKey = Annotated[str | KeyEntry, PlainValidator(_entry, json_schema_input_type=str | KeyEntry)]
