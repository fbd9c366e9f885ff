"""Types that the translated APIs share."""

from typing import Literal

from pydantic import Field

from warmslot.plugin import JSON, Typed


class SchemaFormat(Typed):
    type: Literal["json_schema"] = "json_schema"
    definition: JSON = Field(alias="schema")

    def for_chat(self) -> JSON:
        return {"type": "json_schema", "json_schema": {"schema": self.definition}}
