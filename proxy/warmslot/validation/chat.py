"""The body of a chat, in the shape that the pipeline may count on."""

import abc
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from warmslot.llamacpp import wrapper
from warmslot.plugin import JSON, Typed
from warmslot.validation.fields import ByShape, ByType, CountOrNone, Size, at_most, invalid
from warmslot.validation.generation import Generation, Logprobs, Word
from warmslot.validation.json_size import MAX_DEPTH, holds_deep_json
from warmslot.validation.options import MAX_TOOLS

MAX_MESSAGES = 10_000
MAX_PARTS = 1_000
MAX_VARIABLES = 4 * 1024**2
PART_TYPES = ("text", "image_url", "input_audio", "input_video", "video_url", "file")

_RESERVED_VARIABLES = ("messages", "tools", "bos_token", "eos_token", wrapper.HISTORY, wrapper.OPENING)
"""The server lets a request's variables replace its own, and no check or plugin would have seen what they hold."""


class Completed(Typed):
    """An object that is put in order in place, because the pipeline and the server read the body, not its model."""

    @classmethod
    @abc.abstractmethod
    def complete(cls, data: JSON) -> JSON:
        """Fill in what a client may leave out. Returns what is to be checked."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        """SDKs send nulls for fields that a reply lacked, some of which the server refuses."""
        if not isinstance(data, dict):
            return data
        if None in data.values():
            for name in [name for name, value in data.items() if value is None and name != "content"]:
                del data[name]
        return cls.complete(data)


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


FunctionType: TypeAlias = Annotated[str, AfterValidator(_function_only), Field(examples=["function"])]


class CalledFunction(Completed):
    name: str
    arguments: Annotated[Annotated[str, AfterValidator(_shallow)] | JSON, ByShape("a string")]

    @classmethod
    def complete(cls, data: JSON) -> JSON:
        if data.get("arguments") in (None, []):  # Some languages write an empty object as an empty array.
            data["arguments"] = "{}"
        return data


class ToolCall(Completed):
    type: FunctionType
    id: str = ""
    function: CalledFunction

    @classmethod
    def complete(cls, data: JSON) -> JSON:
        data["type"] = data.get("type") or "function"
        return data


class Message(Completed):
    role: str
    content: Annotated[str | Annotated[list[Part], at_most(MAX_PARTS)], ByShape("a string or an array of parts")] | None
    name: str = ""
    reasoning_content: str = ""
    tool_call_id: str = ""
    tool_calls: Annotated[list[ToolCall], at_most(MAX_TOOLS)] | None = None

    @classmethod
    def complete(cls, data: JSON) -> JSON:
        if data.get("content") is not None:
            return data
        role = data.get("role")
        if role == "assistant" and data.get("tool_calls"):
            return data | {"content": None}
        if "content" in data or role in ("assistant", "tool"):
            data["content"] = ""
        return data


class Function(Completed):
    name: Word
    description: str = ""
    parameters: JSON | None = None

    @classmethod
    def complete(cls, data: JSON) -> JSON:
        """Plugins count on both being there."""
        data.setdefault("description", "")
        data.setdefault("parameters", {})
        return data


class Tool(Typed):
    type: FunctionType
    function: Function


class ChatBody(Generation):
    messages: Annotated[list[Message], at_most(MAX_MESSAGES), Field(min_length=1)]
    tools: Annotated[list[Tool], at_most(MAX_TOOLS)] = Field([])
    parallel_tool_calls: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: Annotated[JSON, Size(MAX_VARIABLES)] = Field({})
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
