"""An entry of `api_keys`."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, PlainValidator, StringConstraints, model_validator

from warmslot.config.values import Count
from warmslot.strict import StrictModel, mistake_at

Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _one_line(name: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError("a name can't hold line breaks or other control characters")
    return name


def _header(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise ValueError("expected the name of a header, such as X-OpenWebUI-User-Id")
    if name.lower() in ("authorization", "x-api-key", "cookie"):
        raise ValueError("that header holds a secret, and people's names are shown in logs and usage")
    return name


class PersonLimits(StrictModel):
    max_concurrent: Count | None = None
    """Like the key's limit, for each person whom `user_header` names."""
    requests_per_minute: Count | None = None
    """Likewise."""
    tokens_per_day: Count | None = None
    """Likewise."""


class KeyEntry(StrictModel):
    key: Annotated[Word, Field(repr=False)]
    """The secret."""
    name: Annotated[Word, Field(max_length=100), AfterValidator(_one_line)] | None = None
    """What records, logs and usage show. By default `unnamed-` and 8 digits of the key's SHA-256."""
    admin: bool = False
    """Whether it may use `/admin/...` and `/metrics`."""
    monitor: bool = False
    """Whether it may read the status and `/metrics`, and do nothing else."""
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
    background: bool = False
    """Whether its requests use only what others leave, and are paused for them."""
    user_header: Annotated[Word, AfterValidator(_header)] | None = None
    """The header in which this key names the person who is asking. Each has a cache, a share and usage."""
    per_user: PersonLimits = PersonLimits()

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.monitor and self.admin:
            raise mistake_at(("monitor",), "a `monitor` key may only read, so it can't be an `admin` too")
        if self.per_user != PersonLimits() and not self.user_header:
            raise mistake_at(("per_user",), "it needs `user_header`, which says who each person is")
        if self.user_header and "/" in (self.name or ""):
            raise mistake_at(("name",), "with `user_header`, it can't hold `/`, which comes before a person's name")
        return self


def check_names(entries: Sequence[KeyEntry]) -> None:
    """A person is named `KEY_NAME/PERSON`, so no key may be."""
    with_people = {entry.name for entry in entries if entry.user_header}
    for number, entry in enumerate(entries):
        key_name, slash, _ = (entry.name or "").partition("/")
        if slash and key_name in with_people:
            raise mistake_at(("api_keys", number, "name"), f"this could be the name of a person behind `{key_name}`")


def _entry(value: Any) -> str | KeyEntry:
    """A union would report each mistake twice, once for each form."""
    if isinstance(value, dict | KeyEntry):
        return KeyEntry.model_validate(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("expected a key that is not empty, or lines that include `key: ...`")
    return str(value).strip()


ApiKey = Annotated[str | KeyEntry, PlainValidator(_entry, json_schema_input_type=str | KeyEntry)]
