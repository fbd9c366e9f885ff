"""The body of a request to the Messages API."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from warmslot.api.dialects.tool_results import as_parts
from warmslot.api.dialects.translation import SchemaFormat
from warmslot.plugin import JSON, Typed
from warmslot.validation.chat import MAX_MESSAGES, MAX_PARTS
from warmslot.validation.fields import ByType, Size, Unknown, Whole, at_most, or_string
from warmslot.validation.generation import MAX_STOP_CHARS, MAX_STOPS
from warmslot.validation.options import MAX_TOOLS

Blocks: TypeAlias = Annotated[
    list["Block"], at_most(MAX_PARTS), or_string(lambda text: [{"type": "text", "text": text}])
]


class Text(Typed):
    type: Literal["text"]
    text: str


class Base64Source(Typed):
    type: Literal["base64"]
    media_type: str
    data: str


class UrlSource(Typed):
    type: Literal["url"]
    url: str


class Image(Typed):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | Unknown, ByType()]


class TextSource(Typed):
    type: Literal["text"]
    data: str


class ContentSource(Typed):
    type: Literal["content"]
    content: Blocks


class Document(Typed):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource | Base64Source | Unknown, ByType()]
    title: str = ""
    context: str = ""


class SearchResult(Typed):
    type: Literal["search_result"]
    content: Blocks
    title: str = ""
    source: str = ""


class ToolReference(Typed):
    type: Literal["tool_reference"]
    tool_name: str


class Thinking(Typed):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Typed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JSON | str | list[Any] = Field({})
    """Some clients keep the text of arguments that they could not parse."""


def _result(result: Any) -> Any:
    return as_parts(result, lambda url: {"type": "image", "source": {"type": "url", "url": url}})


class ToolResult(Typed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Blocks, BeforeValidator(_result)] = Field([])
    is_error: bool = False
    status: str = ""


class Compaction(Typed):
    type: Literal["compaction"]
    content: str = ""


class Tool(Typed):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: JSON | None = None
    strict: bool = False
    defer_loading: bool = False


class ToolName(Typed):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Typed):
    type: Literal["tool_definition"]
    definition: Annotated[Tool | Unknown, ByType()]


class ToolChange(Typed):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolName | ToolDefinition | Unknown, ByType()] | None = None


Block: TypeAlias = Annotated[
    Text
    | Image
    | Document
    | SearchResult
    | ToolReference
    | Thinking
    | ToolUse
    | ToolResult
    | ToolChange
    | Compaction
    | Unknown,
    ByType(),
]


class Turn(Typed):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    @model_validator(mode="before")
    @classmethod
    def _system_needs_no_content(cls, data: Any) -> Any:
        is_bare = isinstance(data, dict) and data.get("role") == "system" and data.get("content") is None
        return data | {"content": []} if is_bare else data


class ToolMode(Typed):
    type: Literal["auto", "any", "none"] = "auto"
    disable_parallel_tool_use: bool = False


class NamedTool(Typed):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Typed):
    type: str = ""
    budget_tokens: Whole = 0


class OutputConfig(Typed):
    effort: str = ""
    format: SchemaFormat | None = None


class MessagesRequest(Typed):
    """Fields that are not named here go to llama-server."""

    messages: Annotated[list[Turn], at_most(MAX_MESSAGES), Field(min_length=1)]
    system: Blocks = Field([])
    stop_sequences: Annotated[list[Annotated[str, Size(MAX_STOP_CHARS)]], at_most(MAX_STOPS)] = Field([])
    tools: Annotated[list[Annotated[Tool | Unknown, ByType()]], at_most(MAX_TOOLS)] = Field([])
    tool_choice: Annotated[ToolMode | NamedTool, ByType('must be "auto", "any", "tool" or "none"')] = Field(
        default_factory=ToolMode
    )
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: SchemaFormat | None = None
