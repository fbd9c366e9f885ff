"""The body of a request to the Responses API."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from warmslot.api.dialects.tool_results import as_parts
from warmslot.api.dialects.translation import SchemaFormat, as_json
from warmslot.plugin import JSON, Typed
from warmslot.validation.chat import MAX_MESSAGES, MAX_PARTS
from warmslot.validation.fields import ByType, Unknown, Whole, at_most, or_string, refused_if_set
from warmslot.validation.options import MAX_TOOLS

MAX_ITEMS = 3 * MAX_MESSAGES


class Text(Typed):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Refusal(Typed):
    type: Literal["refusal"]
    refusal: str


class Image(Typed):
    type: Literal["input_image"]
    image_url: Annotated[str, BeforeValidator(lambda url: url.get("url") if isinstance(url, dict) else url)] = ""
    file_id: str = ""


class Audio(Typed):
    type: Literal["input_audio"]
    input_audio: JSON | None = None
    audio_url: str = ""
    file_id: str = ""


class File(Typed):
    type: Literal["input_file"]
    filename: str = ""
    file_data: str = ""


Part: TypeAlias = Annotated[Text | Refusal | Image | Audio | File | Unknown, ByType()]
Parts: TypeAlias = Annotated[list[Part], at_most(MAX_PARTS), or_string(lambda text: [{"type": "text", "text": text}])]


class Named(Typed):
    name: str
    namespace: str = ""


class Definition(Named):
    description: str = ""
    defer_loading: bool = False


class Function(Definition):
    type: Literal["function"]
    parameters: JSON | None = None
    strict: bool = False


class TextGrammar(Typed):
    definition: str = ""


class Custom(Definition):
    type: Literal["custom"]
    format: TextGrammar = Field(default_factory=TextGrammar)


Callables: TypeAlias = Annotated[list[Annotated[Function | Custom | Unknown, ByType()]], at_most(MAX_TOOLS)]


class Namespace(Typed):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Callables


class Search(Typed):
    type: Literal["tool_search"]
    execution: str = "server"
    description: str = ""
    parameters: JSON | None = None


Tool: TypeAlias = Annotated[Function | Custom | Namespace | Search | Unknown, ByType()]
Tools: TypeAlias = Annotated[list[Tool], at_most(MAX_TOOLS)]


class AllowedTools(Typed):
    type: Literal["allowed_tools"]
    mode: str = "auto"
    tools: Callables


ToolChoice: TypeAlias = Annotated[
    Function | Custom | AllowedTools | Unknown, ByType(), or_string(lambda mode: {"type": mode})
]


class Turn(Typed):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts


class Thought(Typed):
    text: str


class Reasoning(Typed):
    type: Literal["reasoning"]
    content: Annotated[list[Thought], at_most(MAX_PARTS)] = Field([])
    summary: Annotated[list[Thought], at_most(MAX_PARTS)] = Field([])
    encrypted_content: str = ""


class FunctionCall(Named):
    type: Literal["function_call"]
    call_id: str
    arguments: Annotated[str, BeforeValidator(as_json)] = ""


class CustomCall(Named):
    type: Literal["custom_tool_call"]
    call_id: str
    input: str


def _output(result: Any) -> Any:
    return as_parts(result, lambda url: {"type": "input_image", "image_url": url})


class CallOutput(Typed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Annotated[Parts, BeforeValidator(_output)]


class SearchCall(Typed):
    type: Literal["tool_search_call"]
    call_id: str | None = None
    """A search that the vendor ran has none."""
    arguments: Annotated[str, BeforeValidator(as_json)] = ""


class SearchOutput(Typed):
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Tools


class AdditionalTools(Typed):
    type: Literal["additional_tools"]
    tools: Tools


class Compaction(Typed):
    type: Literal["compaction"]
    encrypted_content: str


class CompactionTrigger(Typed):
    type: Literal["compaction_trigger"]


class Reference(Typed):
    type: Literal["item_reference"]
    id: str


def _typed_reference(item: Any) -> Any:
    """A reference may leave its type out, as a message may."""
    is_bare = isinstance(item, dict) and "id" in item and "role" not in item and item.get("type") is None
    return item | {"type": "item_reference"} if is_bare else item


Item: TypeAlias = Annotated[
    Turn
    | Reasoning
    | FunctionCall
    | CustomCall
    | CallOutput
    | SearchCall
    | SearchOutput
    | AdditionalTools
    | Compaction
    | CompactionTrigger
    | Reference
    | Unknown,
    ByType(),
    BeforeValidator(_typed_reference),
]
Items: TypeAlias = Annotated[
    list[Item], at_most(MAX_ITEMS), or_string(lambda text: [{"role": "user", "content": text}])
]


class BroughtTools(Typed):
    """The tools that input items have brought, which later responses of the conversation may call too."""

    listed: list[Tool] = Field([])
    defined: list[Tool] = Field([])

    @classmethod
    def joined(cls, several: Sequence["BroughtTools"]) -> "BroughtTools":
        listed = [tool for one in several for tool in one.listed]
        defined = [tool for one in several for tool in one.defined]
        return cls.model_construct(listed=listed, defined=defined)


class ReasoningConfig(Typed):
    effort: str = ""
    summary: str = ""
    generate_summary: str = ""
    """The older name."""

    @property
    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary) not in ("", "none")


class PlainFormat(Typed):
    type: Literal["text", "json_object"] = "text"


class TextConfig(Typed):
    format: Annotated[PlainFormat | SchemaFormat, ByType('must be "text", "json_object" or "json_schema"')] = Field(
        default_factory=PlainFormat
    )


class ResponsesRequest(Typed):
    """Fields that are not named here go to llama-server."""

    input: Items = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: Annotated[Any, refused_if_set("is not supported. Use `previous_response_id` instead")] = None
    prompt: Annotated[Any, refused_if_set("is not supported. Send `instructions` instead")] = None
    tools: Tools = Field([])
    tool_choice: ToolChoice = Field("auto", validate_default=True)
    parallel_tool_calls: bool = True
    max_output_tokens: Whole | None = None
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    text: TextConfig = Field(default_factory=TextConfig)
    include: list[Any] = Field([])
    top_logprobs: Whole = 0
    metadata: JSON = Field({})
    store: bool = True
