"""Types that the translated APIs share."""

from typing import Literal

from pydantic import Field

from warmslot.plugin import JSON, Typed


class SchemaFormat(Typed):
    type: Literal["json_schema"] = "json_schema"
    definition: JSON = Field(alias="schema")
    description: str = ""
    strict: bool = False

    def for_chat(self) -> JSON:
        labels = self.model_dump(include={"description", "strict"}, exclude_defaults=True)
        return {"type": "json_schema", "json_schema": labels | {"schema": self.definition}}
