"""The body of a chat, in the shape that the pipeline may count on."""

from typing import Annotated, Literal, NotRequired, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from typing_extensions import TypedDict

from warmslot.llamacpp import wrapper
from warmslot.plugin import JSON, Typed
from warmslot.validation.fields import ByShape, ByType, CountOrNone, Size, at_most, invalid
from warmslot.validation.generation import GenerationBody, Logprobs, Word
from warmslot.validation.json_size import MAX_DEPTH, holds_deep_json
from warmslot.validation.options import MAX_TOOLS

MAX_MESSAGES = 10_000
MAX_PARTS = 1_000
MAX_VARIABLES = 2**21
PART_TYPES = ("text", "image_url", "input_audio", "input_video", "video_url", "file")

_RESERVED_VARIABLES = ("messages", "tools", "bos_token", "eos_token", wrapper.HISTORY, wrapper.OPENING)
"""The server lets a request's variables replace its own, and no check or plugin would have seen what they hold."""


class TextPart(Typed):
    type: Literal["text"]
    text: str


class MediaPart(Typed):
    """The `images` plugin reads the many forms of these, and puts a note in the place of an old one that is damaged."""

    type: Literal["image_url", "input_audio"]


class Video(Typed):
    data: str | None = None
    url: str | None = Field(None, validate_default=True)

    @field_validator("url")
    @classmethod
    def _unless_data(cls, url: str | None, info: ValidationInfo) -> str | None:
        if url is None and info.data.get("data") is None:
            raise ValueError("is required")
        return url


VideoSource: TypeAlias = Annotated[str | Video, ByShape("a string or an object")]


class InputVideoPart(Typed):
    type: Literal["input_video"]
    input_video: VideoSource


class VideoUrlPart(Typed):
    type: Literal["video_url"]
    video_url: VideoSource


class File(Typed):
    file_data: str
    filename: str = ""


class FilePart(Typed):
    type: Literal["file"]
    file: File


Part: TypeAlias = Annotated[
    TextPart | MediaPart | InputVideoPart | VideoUrlPart | FilePart, ByType(f"must be one of {', '.join(PART_TYPES)}")
]


def _shallow(arguments: str) -> str:
    if holds_deep_json(arguments):
        raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
    return arguments


def _function_only(kind: str) -> str:
    """The Chat API has turned its custom tools into functions by now."""
    if kind != "function":
        raise ValueError('must be "function" or "custom"')
    return kind


Arguments: TypeAlias = Annotated[str, AfterValidator(_shallow)]
NoArguments: TypeAlias = Annotated[list[str], at_most(0)]
"""Some languages write an empty object as an empty array."""
Parts: TypeAlias = Annotated[list[Part], at_most(MAX_PARTS)]
FunctionType: TypeAlias = Annotated[str, AfterValidator(_function_only), Field(examples=["function"])]


# Every turn brings hundreds of the following objects. As TypedDicts they are checked with no call into Python.


class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[Annotated[Arguments | JSON | NoArguments, ByShape("a string")] | None]


class ToolCall(TypedDict):
    type: NotRequired[Literal["function", ""] | None]
    id: NotRequired[str | None]
    function: CalledFunction


class Message(TypedDict):
    role: str
    content: NotRequired[Annotated[str | Parts, ByShape("a string or an array of parts")] | None]
    name: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_call_id: NotRequired[str | None]
    tool_calls: NotRequired[Annotated[list[ToolCall], at_most(MAX_TOOLS)] | None]


class Function(TypedDict):
    name: Word
    description: NotRequired[str | None]
    parameters: NotRequired[JSON | None]


class Tool(TypedDict):
    type: FunctionType
    function: Function


Tools: TypeAlias = Annotated[list[Tool], at_most(MAX_TOOLS), BeforeValidator(lambda tools: tools or [])]
"""Some languages write an empty array as an empty object."""


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], at_most(MAX_MESSAGES), Field(min_length=1)]
    tools: Tools = Field(default_factory=list)
    parallel_tool_calls: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: Annotated[JSON, Size(MAX_VARIABLES)] = Field(default_factory=dict)
    reasoning_effort: Word = ""
    thinking_budget_tokens: CountOrNone = -1
    top_logprobs: Logprobs | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for variable in _RESERVED_VARIABLES:
            if variable in self.chat_template_kwargs:
                raise invalid(f"chat_template_kwargs.{variable}", "is reserved")
        if self.top_logprobs is not None and not self.logprobs:
            raise invalid("top_logprobs", "needs `logprobs: true`")
        return self

    @classmethod
    def check(cls, body: JSON) -> Self:
        """What a client may leave out, and plugins count on, is filled in."""
        checked = super().check(body)
        for index, message in enumerate(body["messages"]):
            _complete_message(message, index)
        for tool in body.get("tools") or ():
            function = tool["function"]
            function["description"] = function.get("description") or ""
            function["parameters"] = function.get("parameters") or {}
        return checked


def _complete_message(message: JSON, index: int) -> None:
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise invalid(f"messages[{index}].content", "is required")
    # SDKs send nulls for fields that a reply lacked, some of which the server refuses.
    if None in message.values():
        for name in [name for name, value in message.items() if value is None and name != "content"]:
            del message[name]
    for call in message.get("tool_calls", ()):
        call["type"] = "function"
        if call.get("id") is None:
            call.pop("id", None)
        if call["function"].get("arguments") in (None, []):
            call["function"]["arguments"] = "{}"
    if message.get("content") is None and not (message["role"] == "assistant" and message.get("tool_calls")):
        message["content"] = ""
